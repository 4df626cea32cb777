#include "worker/agent/agent.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "proto/rpc.h"
#include "worker/agent/heartbeat.h"
#include "worker/agent/rank_environment.h"
#include "worker/agent/subprocess.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// For the calls that do not wait. One that is lost is made again after the next registration.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// For the coordinator to notice the death of the worker that had this one's name.
constexpr absl::Duration kNameWait = absl::Seconds(3);

std::string DescribeRankExit(const ExitStatus& status) {
  std::string how = status.Describe();
  if (status.signal == SIGKILL) how += ", perhaps because memory ran out";
  if (status.signal == 0 && status.code == 0) how += " before the job's end";
  return how;
}

absl::Status CheckRoots(const v1::Assignment& assignment, const std::vector<std::string>& roots) {
  if (roots.empty()) return absl::OkStatus();
  for (const std::string& path : assignment.paths()) {
    const auto holds_path = [&path](const std::string& root) {
      std::error_code ignored;  // The result is then empty.
      const fs::path below = fs::relative(path, root, ignored);
      return !below.empty() && *below.begin() != "..";
    };
    if (std::ranges::any_of(roots, holds_path)) continue;
    return absl::PermissionDeniedError(absl::StrCat(path, " is in no --root of the worker"));
  }
  return absl::OkStatus();
}

class Agent {
 public:
  Agent(const AgentOptions& options, StopSignals& signals, Connection connection)
      : options_(options),
        signals_(signals),
        connection_(std::move(connection)),
        stub_(v1::WorkerService::NewStub(connection_.channel())) {}

  absl::Status Run() {
    const StopSignals::Handler leave(signals_, [this] { OnSignal(); });
    BecomeNew();
    absl::Duration name_taken;
    for (bool said_waiting = false;; absl::SleepFor(kRetryPause)) {
      const absl::Status end = Serve();
      if (end.ok() || signals_.urgent() || (signals_.received() != 0 && !rank_)) break;
      if (absl::IsDeadlineExceeded(end)) {
        absl::FPrintF(stderr, "%s; joining again as a new worker\n", end.message());
        BecomeNew();
      } else if (absl::IsUnavailable(end) || absl::IsCancelled(end)) {
        if (std::exchange(said_waiting, true)) continue;
        absl::FPrintF(stderr, "waiting for the coordinator at %s\n", options_.coordinator.address);
      } else if (absl::IsAlreadyExists(end) && name_taken < kNameWait) {
        name_taken += kRetryPause;
      } else {
        Follow({});
        return {end.code(), absl::StrCat("cannot join the coordinator at ",
                                         options_.coordinator.address, ": ", end.message())};
      }
    }
    Follow({});
    return absl::OkStatus();
  }

 private:
  // Gives up the rank, and the identity under which a job may still count on it.
  void BecomeNew() {
    Follow({});
    std::random_device entropy;
    const absl::MutexLock lock(mutex_);
    id_.set_name(options_.name);
    id_.set_incarnation(std::uniform_int_distribution<uint64_t>()(entropy));
  }

  // One registration, until it ends. The rank lives on: the coordinator may only be restarting.
  absl::Status Serve() {
    const std::shared_ptr<grpc::ClientContext> context = connection_.NewContext();
    v1::RegisterWorkerRequest request;
    {
      const absl::MutexLock lock(mutex_);
      registration_ = context;
      *request.mutable_worker() = id_;
    }
    if (signals_.urgent()) return absl::OkStatus();
    const auto stream = stub_->RegisterWorker(context.get(), request);
    std::optional<Heartbeat> heartbeat;
    for (v1::RegisterWorkerResponse order; stream->Read(&order);) {
      if (!heartbeat) {
        v1::HeartbeatRequest beat;
        *beat.mutable_worker() = request.worker();
        heartbeat.emplace(connection_, beat, absl::Seconds(order.heartbeat_seconds()));
        options_.on_registered();
        if (signals_.received() != 0) AskToRetire();
        ReportExit();
      }
      Follow(order.assignment());
    }
    return FromGrpc(stream->Finish());
  }

  void OnSignal() {
    if (!signals_.urgent()) {
      AskToRetire();
      return;
    }
    const absl::MutexLock lock(mutex_);
    if (registration_) registration_->TryCancel();
  }

  void AskToRetire() {
    v1::RetireWorkerRequest request;
    {
      const absl::MutexLock lock(mutex_);
      *request.mutable_worker() = id_;
    }
    v1::RetireWorkerResponse response;
    stub_->RetireWorker(connection_.NewContext(kCallTimeout).get(), request, &response);
  }

  // An assignment with no rank is none.
  void Follow(const v1::Assignment& assignment) {
    std::string wanted = assignment.SerializeAsString();
    if (wanted == following_) return;
    following_ = std::move(wanted);
    rank_.reset();
    {
      const absl::MutexLock lock(mutex_);
      exit_.reset();
    }
    if (!assignment.has_rank()) return;
    if (const absl::Status status = StartRank(assignment); !status.ok()) {
      OnExit(assignment.rank(), absl::StrCat("did not start: ", status.message()));
    }
  }

  absl::Status StartRank(const v1::Assignment& assignment) {
    ZEROD_RETURN_IF_ERROR(CheckRoots(assignment, options_.roots));
    const v1::RankId& id = assignment.rank();
    const std::string threads = absl::StrCat(assignment.threads());
    const fs::path log = assignment.log_path();
    std::error_code ignored;  // Opening the log reports it.
    fs::create_directories(log.parent_path(), ignored);
    SubprocessOptions rank{
        .argv = {options_.rank_program},
        .environment = {{kCoordinatorVariable, options_.coordinator.address},
                        {kTokenVariable, options_.coordinator.token},
                        {kJobVariable, id.job_id()},
                        {kGenerationVariable, absl::StrCat(id.generation())},
                        {kRankVariable, absl::StrCat(id.rank())},
                        {"OMP_NUM_THREADS", threads},
                        {"MKL_NUM_THREADS", threads}},
        .log = log,
        .ignored_signals = {SIGINT, SIGTERM},
        .on_exit = [this, id](const ExitStatus& status) { OnExit(id, DescribeRankExit(status)); }};
    ZEROD_ASSIGN_OR_RETURN(rank_, Subprocess::Start(std::move(rank)));
    absl::FPrintF(stderr, "rank %d of job %s, generation %d, is process %d\n", id.rank(),
                  id.job_id(), id.generation(), rank_->pid());
    return absl::OkStatus();
  }

  void OnExit(const v1::RankId& id, const std::string& how) {
    absl::FPrintF(stderr, "rank %d %s\n", id.rank(), how);
    {
      const absl::MutexLock lock(mutex_);
      *exit_.emplace().mutable_rank() = id;
      exit_->set_how(how);
    }
    ReportExit();
  }

  void ReportExit() {
    std::optional<v1::ReportRankExitRequest> request;
    {
      const absl::MutexLock lock(mutex_);
      request = exit_;
    }
    if (!request) return;
    v1::ReportRankExitResponse response;
    stub_->ReportRankExit(connection_.NewContext(kCallTimeout).get(), *request, &response);
  }

  const AgentOptions& options_;
  StopSignals& signals_;
  const Connection connection_;
  const std::unique_ptr<v1::WorkerService::Stub> stub_;
  absl::Mutex mutex_;
  v1::WorkerId id_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::ClientContext> registration_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ReportRankExitRequest> exit_ ABSL_GUARDED_BY(mutex_);  // Of the current rank.
  std::string following_;  // The assignment, serialized.
  std::unique_ptr<Subprocess> rank_;
};

}  // namespace

absl::Status RunAgent(const AgentOptions& options, StopSignals& signals) {
  ZEROD_ASSIGN_OR_RETURN(Connection connection, Connection::Open(options.coordinator));
  return Agent(options, signals, std::move(connection)).Run();
}

}  // namespace zerod
