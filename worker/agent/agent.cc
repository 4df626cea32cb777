#include "worker/agent/agent.h"

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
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
#include "host/leftover_files.h"
#include "host/openmp.h"
#include "host/python.h"
#include "host/sandbox/confine.h"
#include "host/standard_streams.h"
#include "host/subprocess.h"
#include "rpc/conventions.h"
#include "rpc/rpc.h"
#include "storage/descriptor.h"
#include "storage/files.h"
#include "worker/agent/task_pool.h"
#include "worker/link/heartbeat.h"
#include "worker/link/worker_log.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

// For the calls that do not wait. One that is lost is made again after the next registration.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// For the coordinator to notice the death of the worker that had this one's name.
constexpr absl::Duration kNameWait = absl::Seconds(3);
// For a killed rank to go. Giving back much memory is slow.
constexpr int kKillSeconds = 60;

std::string DescribeRankExit(const ExitStatus& status) {
  std::string how = status.Describe();
  if (status.signal == SIGKILL) how += ", perhaps because memory ran out";
  if (status.signal == 0 && status.code == 0) how += " before the job's end";
  return how;
}

// The rank looks further, at what these folders hold and at what its config names.
absl::StatusOr<Descriptor> OpenLog(const v1::Assignment& assignment, const Roots& roots) {
  for (const std::string& path : assignment.paths()) {
    if (!path.empty()) ZEROD_RETURN_IF_ERROR(roots.Find(path, Roots::Access::kRead).status());
  }
  return roots.Open(assignment.log_path(), Roots::Access::kWrite);
}

std::map<std::string, std::string> ChildEnvironment(const AgentOptions& options) {
  std::map<std::string, std::string> variables = EndpointVariables(options.coordinator);
  variables.insert(options.offer.environment.begin(), options.offer.environment.end());
  return variables;
}

class Agent {
 public:
  Agent(const AgentOptions& options, StopSignals& signals, Connection connection)
      : options_(options),
        signals_(signals),
        connection_(std::move(connection)),
        tasks_({connection_, log_, options.offer.info.rank_program(), ChildEnvironment(options)}) {}

  absl::Status Run() {
    const StopSignals::Handler leave(signals_, [this] { OnSignal(); });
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
      if (end.ok() || signals_.urgent() || (signals_.received() != 0 && !rank_)) break;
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
    for (v1::RegisterWorkerResponse instruction; stream->Read(&instruction);) {
      if (!heartbeat) {
        v1::HeartbeatRequest beat;
        *beat.mutable_worker() = request.worker();
        heartbeat.emplace(connection_, beat, absl::Seconds(instruction.heartbeat_seconds()));
        options_.on_registered();
        log_->Line(absl::StrCat("registered as ", options_.name));
        causes_.clear();
        if (signals_.received() != 0 || draining_) AskToRetire();
        ReportExit();
      }
      if (instruction.draining() && !std::exchange(draining_, true)) log_->Line("leaving the pool");
      tasks_.Follow(instruction.tasks());
      Follow(instruction.assignment(), instruction.used_out_dir());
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
  void Follow(const v1::Assignment& assignment, const std::string& used_out_dir = "") {
    std::string wanted = assignment.SerializeAsString();
    if (wanted == following_) return;
    following_ = std::move(wanted);
    KillRank();
    {
      const absl::MutexLock lock(mutex_);
      exit_.reset();
    }
    if (!assignment.has_rank()) return;
    if (const absl::Status status = StartRank(assignment, used_out_dir); !status.ok()) {
      // `zerod train` has no other worker that would do better.
      OnExit(assignment.rank(), absl::StrCat("did not start: ", status.message()),
             /*declined=*/options_.offer.roots.limited());
    }
  }

  // A process that is stuck in a driver or a dead file system outlasts SIGKILL, and keeps the
  // device. The worker then leaves, so as not to look free.
  void KillRank() {
    if (!rank_) return;
    const pid_t pid = rank_->pid();
    const std::future<void> gone = std::async(std::launch::async, [this, pid] {
      if (nccl_files_) nccl_files_->Look();
      rank_.reset();
      nccl_files_.reset();
      RemoveOpenMpRegistration(pid);
    });
    // Waiting in turns keeps a suspension of this process from using up the time.
    for (int turn = 0; turn < kKillSeconds; ++turn) {
      if (gone.wait_for(std::chrono::seconds(1)) == std::future_status::ready) return;
    }
    log_->Line(absl::StrCat("exiting: the rank, process ", pid, ", is still there ", kKillSeconds,
                            " s after SIGKILL. Check this host's device and file systems"));
    AwaitPrinted();
    std::_Exit(1);
  }

  absl::Status StartRank(const v1::Assignment& assignment, const std::string& used_out_dir) {
    // Opening the log would make the folder anew.
    if (!used_out_dir.empty() && !IsDirectory(used_out_dir)) {
      return absl::NotFoundError(used_out_dir + kNotOnHost);
    }
    ZEROD_ASSIGN_OR_RETURN(const Descriptor log, OpenLog(assignment, options_.offer.roots));
    const v1::RankId& id = assignment.rank();
    const std::string threads = absl::StrCat(assignment.threads());
    const char* module = assignment.script()         ? "zerod.rank"
                         : assignment.transformers() ? "zerod.hf.rank"
                                                     : nullptr;
    if (module != nullptr && !options_.offer.info.runs_scripts()) {
      return absl::PermissionDeniedError(kPythonIsNotAllowed);
    }
    SubprocessOptions rank{.argv = module != nullptr
                                       ? PythonCommand({"-m", module})
                                       : RankCommand(options_.offer.info.rank_program()),
                           .environment = ChildEnvironment(options_),
                           .log = absl::StrCat("/proc/self/fd/", log.get()),
                           .ignored_signals = {SIGHUP, SIGINT, SIGTERM}};
    rank.environment.insert({{kJobVariable, id.job_id()},
                             {kGenerationVariable, absl::StrCat(id.generation())},
                             {kRankVariable, absl::StrCat(id.rank())},
                             {"OMP_NUM_THREADS", threads},
                             {"MKL_NUM_THREADS", threads}});
    rank.on_exit = [this, id](const ExitStatus& status) {
      const bool declined = status.code == kExitDeclined;
      OnExit(id, declined ? status.last_line : DescribeRankExit(status), declined);
    };
    ZEROD_ASSIGN_OR_RETURN(rank_, Subprocess::Start(std::move(rank)));
    if (options_.offer.info.device() == "cuda") nccl_files_.emplace(rank_->pid(), kNcclFiles);
    log_->Line(absl::StrFormat("rank %d of job %s, generation %d, is process %d", id.rank(),
                               id.job_id(), id.generation(), rank_->pid()));
    return absl::OkStatus();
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
  std::optional<LeftoverFiles> nccl_files_;
  std::unique_ptr<Subprocess> rank_;
};

}  // namespace

absl::Status RunAgent(const AgentOptions& options, StopSignals& signals) {
  ZEROD_ASSIGN_OR_RETURN(Connection connection, Connection::Open(options.coordinator));
  return Agent(options, signals, std::move(connection)).Run();
}

}  // namespace zerod
