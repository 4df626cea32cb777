#include "worker/agent/agent.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "host/sandbox/confine.h"
#include "rpc/rpc.h"
#include "worker/agent/batcher.h"
#include "worker/agent/rank_runner.h"
#include "worker/agent/task_pool.h"
#include "worker/link/heartbeat.h"
#include "worker/link/worker_log.h"
#include "worker/replicas/replica_store.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

// For the calls that do not wait. One that is lost is made again after the next registration.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// For the coordinator to notice the death of the worker that had this one's name.
constexpr absl::Duration kNameWait = absl::Seconds(3);

// A coordinator with no credentials serves only its own host.
bool IsOnlyHost(const Endpoint& coordinator) {
  return ParseAddress(coordinator.address).value_or(Address()).loopback &&
         coordinator.credentials.empty() && !coordinator.insecure;
}

std::string BatcherOf(const Endpoint& coordinator) {
  return IsOnlyHost(coordinator) ? "" : BatcherName(coordinator);
}

// Each child replaces the token by one of its own.
std::map<std::string, std::string> ChildEnvironment(const AgentOptions& options) {
  std::map<std::string, std::string> variables = EndpointVariables(options.coordinator);
  variables[kBatcherVariable] = BatcherOf(options.coordinator);
  variables.insert(options.offer.environment.begin(), options.offer.environment.end());
  return variables;
}

class Agent {
 public:
  Agent(const AgentOptions& options, StopSignals& signals, Connection connection)
      : options_(options),
        signals_(signals),
        connection_(std::move(connection)),
        tasks_({connection_, log_, options.offer.info.rank_program(), ChildEnvironment(options)}),
        runner_(options.offer, ChildEnvironment(options), log_,
                std::bind_front(&Agent::OnExit, this)) {}

  absl::Status Run() {
    const StopSignals::Handler leave(signals_, [this] { OnSignal(); });
    ZEROD_ASSIGN_OR_RETURN(
        store_, ReplicaStore::Start(IsOnlyHost(options_.coordinator),
                                    [this](const std::string& job) { runner_.WarmUp(job); }));
    BecomeNew();
    if (options_.offer.roots.limited() && !KernelCanConfine()) {
      log_->Line(
          "warning: Landlock is not available, so only zerod's own checks keep jobs in the roots");
    }
    const std::string& credentials = options_.coordinator.credentials;
    if (options_.offer.roots.limited() && !credentials.empty() &&
        options_.offer.roots.Find(std::filesystem::absolute(credentials), Roots::Access::kRead)
            .ok()) {
      log_->Line(
          absl::StrCat("warning: ", credentials, " is in a root, so a job can read the token"));
    }
    for (absl::Duration name_taken;; absl::SleepFor(kRetryPause)) {
      const absl::Status end = Serve();
      if (end.ok() || signals_.urgent() || (signals_.received() != 0 && !runner_.has_rank())) break;
      if (absl::IsDeadlineExceeded(end)) {
        log_->Line(absl::StrCat(end.message(), "; joining again as a new worker"));
        BecomeNew();
      } else if (absl::IsUnavailable(end) || absl::IsCancelled(end)) {
        SayWaiting(end.message());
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
  // The cause may be a certificate that does not fit, so each new one is shown.
  void SayWaiting(std::string_view cause) {
    constexpr size_t kMostCauses = 5;
    if (causes_.size() >= kMostCauses || !causes_.emplace(cause).second) return;
    log_->Line(absl::StrCat("waiting for the coordinator at ", options_.coordinator.address, " (",
                            cause, ")"));
  }

  // Gives up the rank, and the identity under which a job may still count on it.
  void BecomeNew() {
    Follow({});
    tasks_.Follow({});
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
    *request.mutable_info() = options_.offer.info;
    if (signals_.urgent()) return absl::OkStatus();
    const auto stream =
        v1::WorkerService::Stub(connection_.channel()).RegisterWorker(context.get(), request);
    std::optional<Heartbeat> heartbeat;
    std::optional<Batcher> batcher;
    for (v1::RegisterWorkerResponse instruction; stream->Read(&instruction);) {
      if (!heartbeat) {
        v1::HeartbeatRequest beat;
        *beat.mutable_worker() = request.worker();
        const Endpoint& coordinator = options_.coordinator;
        const absl::Duration interval = absl::Seconds(instruction.heartbeat_seconds());
        if (!IsOnlyHost(coordinator)) batcher.emplace(coordinator, connection_, interval);
        heartbeat.emplace(connection_, beat, interval,
                          BatcherLink(BatcherOf(coordinator), coordinator.token, "", interval));
        options_.on_registered();
        log_->Line(absl::StrCat("registered as ", options_.name));
        causes_.clear();
        if (signals_.received() != 0 || draining_) AskToRetire();
        ReportExit();
      }
      if (instruction.draining() && !std::exchange(draining_, true)) log_->Line("leaving the pool");
      tasks_.Follow(instruction.tasks());
      Follow(instruction);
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
    v1::WorkerService::Stub(connection_.channel())
        .RetireWorker(connection_.NewContext(kCallTimeout).get(), request, &response);
  }

  // An assignment with no rank is none.
  void Follow(const v1::RegisterWorkerResponse& instruction) {
    const v1::Assignment& assignment = instruction.assignment();
    store_->Keep({instruction.replicas().begin(), instruction.replicas().end()});
    if (std::ranges::count(instruction.replicas(), runner_.warm_job(), &v1::ReplicaLease::job_id) ==
        0)
      runner_.EndWarmRank();
    std::string wanted = assignment.SerializeAsString();
    if (wanted == following_) return;
    following_ = std::move(wanted);
    runner_.EndRank();
    {
      const absl::MutexLock lock(mutex_);
      exit_.reset();
    }
    if (!assignment.has_rank()) return;
    if (const absl::Status status =
            runner_.StartRank(assignment, instruction.used_out_dir(), store_->name());
        !status.ok()) {
      // `zerod train` has no other worker that would do better.
      OnExit(assignment.rank(), absl::StrCat("did not start: ", status.message()),
             /*declined=*/options_.offer.roots.limited());
    }
  }

  void OnExit(const v1::RankId& id, const std::string& how, bool declined) {
    log_->Line(absl::StrFormat("rank %d %s", id.rank(), how));
    {
      const absl::MutexLock lock(mutex_);
      *exit_.emplace().mutable_rank() = id;
      exit_->set_how(how);
      exit_->set_declined(declined);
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
    v1::WorkerService::Stub(connection_.channel())
        .ReportRankExit(connection_.NewContext(kCallTimeout).get(), *request, &response);
  }

  const AgentOptions& options_;
  StopSignals& signals_;
  const Connection connection_;
  const std::shared_ptr<const WorkerLog> log_ = std::make_shared<WorkerLog>();
  TaskPool tasks_;
  std::set<std::string> causes_;  // Of the wait, that have been shown.
  bool draining_ = false;
  absl::Mutex mutex_;
  v1::WorkerId id_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::ClientContext> registration_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ReportRankExitRequest> exit_ ABSL_GUARDED_BY(mutex_);  // Of the current rank.
  std::string following_;  // The assignment, serialized.
  RankRunner runner_;
  std::unique_ptr<ReplicaStore> store_;
};

}  // namespace

absl::Status RunAgent(const AgentOptions& options, StopSignals& signals) {
  ZEROD_ASSIGN_OR_RETURN(Connection connection, Connection::Open(options.coordinator));
  return Agent(options, signals, std::move(connection)).Run();
}

}  // namespace zerod
