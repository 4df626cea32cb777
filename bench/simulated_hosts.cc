#include "bench/simulated_hosts.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "rpc/call_stream.h"
#include "rpc/convert.h"
#include "rpc/rpc.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {

struct SimulatedHosts::Worker {
  ~Worker() {
    if (registration) registration->TryCancel();
  }

  absl::Status ReadInstructions() {
    if (instructions->Read(&latest)) return absl::OkStatus();
    return absl::AbortedError(
        absl::StrCat(id.name(), " was dropped: ", instructions->Finish().error_message()));
  }

  Connection connection;
  std::unique_ptr<v1::WorkerService::Stub> stub;
  std::optional<BatchStreams> batches;
  v1::WorkerId id;
  std::unique_ptr<grpc::ClientContext> registration;
  std::unique_ptr<grpc::ClientReader<v1::RegisterWorkerResponse>> instructions;
  v1::RegisterWorkerResponse latest;
};

SimulatedHosts::SimulatedHosts(int hosts) : workers_(static_cast<size_t>(hosts) * kRanks) {}

absl::StatusOr<std::unique_ptr<SimulatedHosts>> SimulatedHosts::Start(const Endpoint& endpoint,
                                                                      int hosts) {
  std::unique_ptr<SimulatedHosts> all(new SimulatedHosts(hosts));
  for (int i = 0; i < hosts * kRanks; ++i) ZEROD_RETURN_IF_ERROR(all->Register(endpoint, i));
  for (const std::unique_ptr<Worker>& worker : all->workers_) {
    while (!worker->latest.has_assignment()) ZEROD_RETURN_IF_ERROR(worker->ReadInstructions());
    ++all->seated_;
  }
  return all;
}

absl::Status SimulatedHosts::Register(const Endpoint& endpoint, int number) {
  Worker& worker = *(workers_[number] = std::make_unique<Worker>());
  ZEROD_ASSIGN_OR_RETURN(worker.connection, Connection::Open(endpoint));
  worker.stub = v1::WorkerService::NewStub(worker.connection.channel());
  worker.batches.emplace(worker.connection);
  worker.id.set_name(absl::StrCat("worker-", number));
  v1::RegisterWorkerRequest request;
  *request.mutable_worker() = worker.id;
  request.mutable_info()->set_host(absl::StrCat("host-", number / kRanks));
  request.mutable_info()->add_roots("/shared");
  worker.registration = worker.connection.NewContext();
  worker.instructions = worker.stub->RegisterWorker(worker.registration.get(), request);
  ZEROD_RETURN_IF_ERROR(worker.ReadInstructions());
  if (number == 0)
    beater_ =
        std::thread(&SimulatedHosts::Beat, this, absl::Seconds(worker.latest.heartbeat_seconds()));
  registered_ = number + 1;
  return absl::OkStatus();
}

SimulatedHosts::~SimulatedHosts() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  if (beater_.joinable()) beater_.join();
  const auto quiet = [this] { return beats_ == 0; };
  const absl::MutexLock lock(mutex_, absl::Condition(&quiet));
}

// Spread evenly over the interval, as the heartbeats of separate hosts are. One that fails ends a
// lease, and so a later report.
void SimulatedHosts::Beat(absl::Duration interval) {
  const int64_t hosts = std::ssize(workers_) / kRanks;
  absl::Time due = absl::Now();
  for (int64_t turn = 0;; ++turn) {
    due = std::max(due + interval / hosts, absl::Now() - interval);
    const int first = static_cast<int>(turn % hosts) * kRanks;
    {
      const absl::MutexLock lock(mutex_);
      if (mutex_.AwaitWithDeadline(absl::Condition(&stopping_), due)) return;
      if (first >= registered_) continue;
      ++beats_;
    }
    v1::BatchHeartbeatsRequest request;
    for (int number = first; number < std::min<int>(first + kRanks, registered_); ++number) {
      *request.add_beats()->mutable_worker() = workers_[number]->id;
      if (number >= seated_) continue;
      v1::HeartbeatRequest& beat = *request.add_beats();
      *beat.mutable_rank() = workers_[number]->latest.assignment().rank();
      beat.set_collective(turn);
    }
    workers_[first]->batches->beats.Call(std::move(request), [this](const auto&) {
      const absl::MutexLock lock(mutex_);
      --beats_;
    });
  }
}

void SimulatedHosts::Report(int host, int64_t step, std::function<void(absl::Status)> done) {
  const int first = host * kRanks;
  v1::BatchReportsRequest batch;
  for (int number = first; number < first + kRanks; ++number) {
    const v1::RankId& id = workers_[number]->latest.assignment().rank();
    StepReport report{
        .step = step, .losses = {{.micro_batch = id.rank(), .loss = 0.01}}, .tokens = 1024};
    report.squared_norm.Add(0.1 * static_cast<double>(number + step));
    v1::ReportStepRequest& request = *batch.add_reports();
    *request.mutable_rank() = id;
    *request.mutable_report() = ToProto(report);
    request.mutable_usage()->set_compute_seconds(1);
  }
  workers_[first]->batches->reports.Call(
      std::move(batch), [step, done = std::move(done)](const auto& response) {
        const bool is_wrong = response.ok() && response->answer().decision().next().step() != step;
        done(is_wrong ? absl::InternalError(absl::StrCat("a wrong decision for step ", step))
                      : response.status());
      });
}

}  // namespace zerod
