#include "bench/simulated_workers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "rpc/convert.h"
#include "rpc/rpc.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

constexpr absl::Duration kDeadline = absl::Minutes(2);

struct Link {
  static absl::StatusOr<Link> Open(const Endpoint& endpoint) {
    ZEROD_ASSIGN_OR_RETURN(const Connection connection, Connection::Open(endpoint));
    return Link{connection, v1::WorkerService::NewStub(connection.channel())};
  }

  Connection connection;
  std::shared_ptr<v1::WorkerService::Stub> stub;
};

template <typename Request, typename Response>
struct Call {
  std::unique_ptr<grpc::ClientContext> context;
  Request request;
  Response response;
};

}  // namespace

struct SimulatedWorkers::Worker {
  ~Worker() {
    if (registration) registration->TryCancel();
  }

  absl::Status ReadInstructions() {
    if (instructions->Read(&latest)) return absl::OkStatus();
    return absl::AbortedError(
        absl::StrCat(id.name(), " was dropped: ", instructions->Finish().error_message()));
  }

  Link own;
  Link of_rank;
  v1::WorkerId id;
  v1::RankId rank;
  std::atomic<bool> seated = false;  // Once it has `rank`.
  std::unique_ptr<grpc::ClientContext> registration;
  std::unique_ptr<grpc::ClientReader<v1::RegisterWorkerResponse>> instructions;
  v1::RegisterWorkerResponse latest;
  Call<v1::ReportStepRequest, v1::ReportStepResponse> report;
};

SimulatedWorkers::SimulatedWorkers(int count) : workers_(count) {}

absl::StatusOr<std::unique_ptr<SimulatedWorkers>> SimulatedWorkers::Start(const Endpoint& endpoint,
                                                                          int count, int sharing) {
  std::unique_ptr<SimulatedWorkers> all(new SimulatedWorkers(count));
  for (int i = 0; i < count; ++i)
    ZEROD_RETURN_IF_ERROR(all->Register(endpoint, i, i % sharing != 0));
  for (const std::unique_ptr<Worker>& worker : all->workers_) {
    while (!worker->latest.has_assignment()) ZEROD_RETURN_IF_ERROR(worker->ReadInstructions());
    worker->rank = worker->latest.assignment().rank();
    worker->seated = true;
  }
  return all;
}

absl::Status SimulatedWorkers::Register(const Endpoint& endpoint, int number, bool shares) {
  workers_[number] = std::make_unique<Worker>();
  Worker& worker = *workers_[number];
  if (shares) {
    worker.own = workers_[number - 1]->own;
    worker.of_rank = workers_[number - 1]->of_rank;
  } else {
    ZEROD_ASSIGN_OR_RETURN(worker.own, Link::Open(endpoint));
    ZEROD_ASSIGN_OR_RETURN(worker.of_rank, Link::Open(endpoint));
  }
  worker.id.set_name(absl::StrCat("worker-", number));
  v1::RegisterWorkerRequest request;
  *request.mutable_worker() = worker.id;
  request.mutable_info()->set_host(absl::StrCat("host-", number / 8));
  request.mutable_info()->add_roots("/shared");
  worker.registration = worker.own.connection.NewContext();
  worker.instructions = worker.own.stub->RegisterWorker(worker.registration.get(), request);
  ZEROD_RETURN_IF_ERROR(worker.ReadInstructions());
  if (number == 0) {
    beater_ = std::thread(&SimulatedWorkers::Beat, this,
                          absl::Seconds(worker.latest.heartbeat_seconds()));
  }
  registered_ = number + 1;
  return absl::OkStatus();
}

SimulatedWorkers::~SimulatedWorkers() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  if (beater_.joinable()) beater_.join();
  const auto quiet = [this] {
    mutex_.AssertReaderHeld();
    return beats_ == 0 && reports_ == 0;
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&quiet));
}

// Spread evenly over the interval, as the heartbeats of separate processes are.
void SimulatedWorkers::Beat(absl::Duration interval) {
  const int64_t senders = 2 * std::ssize(workers_);
  absl::Time due = absl::Now();
  for (int64_t turn = 0;; ++turn) {
    due = std::max(due + interval / senders, absl::Now() - interval);
    absl::SleepFor(due - absl::Now());
    const int64_t number = turn % senders / 2;
    {
      const absl::MutexLock lock(mutex_);
      if (stopping_) return;
      if (number >= registered_ || (turn % 2 == 1 && !workers_[number]->seated)) continue;
      ++beats_;
    }
    const Worker& worker = *workers_[number];
    const Link& link = turn % 2 == 0 ? worker.own : worker.of_rank;
    const auto call = std::make_shared<Call<v1::HeartbeatRequest, v1::HeartbeatResponse>>(
        link.connection.NewContext(kDeadline));
    if (turn % 2 == 0) {
      *call->request.mutable_worker() = worker.id;
    } else {
      *call->request.mutable_rank() = worker.rank;
      call->request.set_collective(turn);
    }
    link.stub->async()->Heartbeat(call->context.get(), &call->request, &call->response,
                                  [this, call](const grpc::Status& status) {
                                    const absl::MutexLock lock(mutex_);
                                    error_.Update(FromGrpc(status));
                                    --beats_;
                                  });
  }
}

void SimulatedWorkers::Report(int rank, int64_t step) {
  Worker& worker = *workers_[rank];
  StepReport report{.step = step, .losses = {{.micro_batch = rank, .loss = 0.01}}, .tokens = 1024};
  report.squared_norm.Add(0.1 * static_cast<double>(rank + step));
  auto& call = worker.report;
  call.context = worker.of_rank.connection.NewContext(kDeadline);
  *call.request.mutable_rank() = worker.rank;
  *call.request.mutable_report() = ToProto(report);
  call.request.mutable_usage()->set_compute_seconds(1);
  {
    const absl::MutexLock lock(mutex_);
    ++reports_;
  }
  worker.of_rank.stub->async()->ReportStep(
      call.context.get(), &call.request, &call.response,
      [this, &call, step](const grpc::Status& status) {
        const absl::MutexLock lock(mutex_);
        error_.Update(FromGrpc(status));
        if (call.response.decision().next().step() != step) {
          error_.Update(absl::InternalError(absl::StrCat("a wrong decision for step ", step)));
        }
        if (--reports_ == 0) last_reply_ = BenchClock::now();
      });
}

absl::StatusOr<BenchClock::time_point> SimulatedWorkers::AwaitReplies() {
  const auto answered = [this] {
    mutex_.AssertReaderHeld();
    return reports_ == 0;
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&answered));
  if (!error_.ok()) return error_;
  return last_reply_;
}

}  // namespace zerod
