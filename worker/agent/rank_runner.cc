#include "worker/agent/rank_runner.h"

#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "host/host.h"
#include "host/openmp.h"
#include "host/python.h"
#include "host/standard_streams.h"
#include "rpc/conventions.h"
#include "rpc/endpoint.h"
#include "rpc/tokens.h"
#include "storage/files.h"
#include "storage/objects/cache.h"
#include "worker/replicas/wire.h"

namespace zerod {
namespace {

// For a killed rank to go. Giving back much memory is slow.
constexpr int kKillSeconds = 60;
constexpr int64_t kSpareBytesForWarmRank = int64_t{2} << 30;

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
  ZEROD_RETURN_IF_ERROR(roots.Find(assignment.log_path(), Roots::Access::kWrite).status());
  return roots.Open(LocalPath(assignment.log_path()), Roots::Access::kWrite);
}

}  // namespace

RankRunner::RankRunner(const Offer& offer, std::map<std::string, std::string> environment,
                       std::shared_ptr<const WorkerLog> log, OnExit on_exit)
    : offer_(offer),
      log_(std::move(log)),
      on_exit_(std::move(on_exit)),
      environment_(std::move(environment)) {}

absl::Status RankRunner::StartRank(const v1::Assignment& assignment,
                                   const std::string& used_out_dir, const std::string& store) {
  // Opening the log would make the folder anew.
  if (!used_out_dir.empty() && !IsUrl(used_out_dir) && !IsDirectory(used_out_dir)) {
    return absl::NotFoundError(used_out_dir + kNotOnHost);
  }
  const absl::MutexLock lock(mutex_);
  environment_[kReplicaStoreVariable] = store;
  if (Phase warm = Phase::kWarm;
      warm_ && warm_->assignment.SerializeAsString() == assignment.SerializeAsString() &&
      warm_->phase->compare_exchange_strong(warm, Phase::kRunning)) {
    rank_ = std::exchange(warm_, std::nullopt).value();
    send(rank_->signal.get(), "!", 1, MSG_NOSIGNAL);  // If it has just died, that is reported.
  } else {
    Kill(warm_);
    ZEROD_ASSIGN_OR_RETURN(Process process, Launch(assignment, Phase::kRunning));
    rank_ = std::move(process);
  }
  const pid_t pid = rank_->child->pid();
  if (offer_.info.device() == "cuda") nccl_files_.emplace(pid, kNcclFiles);
  const v1::RankId& id = assignment.rank();
  log_->Line(absl::StrFormat("rank %d of job %s, generation %d, is process %d", id.rank(),
                             id.job_id(), id.generation(), pid));
  return absl::OkStatus();
}

void RankRunner::EndRank() {
  const absl::MutexLock lock(mutex_);
  if (!rank_) return;
  const std::string path = rank_->assignment.log_path();
  Kill(rank_);
  if (!IsUrl(path)) return;
  upload_ =
      std::async(std::launch::async, [path, log = log_, earlier = std::move(upload_)]() mutable {
        std::exchange(earlier, {});
        if (const absl::Status status = Upload(path); !status.ok()) log->Line(status.message());
      });
}

bool RankRunner::has_rank() {
  const absl::MutexLock lock(mutex_);
  return rank_.has_value();
}

void RankRunner::WarmUp(const std::string& job_id) {
  const absl::MutexLock lock(mutex_);
  if (warm_ || !rank_ || rank_->assignment.rank().job_id() != job_id ||
      SpareMemoryBytes() < kSpareBytesForWarmRank)
    return;
  v1::Assignment next = rank_->assignment;
  next.mutable_rank()->set_generation(next.rank().generation() + 1);
  absl::StatusOr<Process> process = Launch(next, Phase::kWarm);
  log_->Line(process.ok() ? absl::StrCat("a warm rank waits, in process ", process->child->pid())
                          : absl::StrCat("there is no warm rank: ", process.status().message()));
  warm_ = process.ok() ? *std::move(process)
                       : Process{next, std::make_shared<std::atomic<Phase>>(Phase::kEnded)};
}

void RankRunner::EndWarmRank() {
  const absl::MutexLock lock(mutex_);
  Kill(warm_);
}

std::string RankRunner::warm_job() {
  const absl::MutexLock lock(mutex_);
  return warm_ ? warm_->assignment.rank().job_id() : "";
}

absl::StatusOr<RankRunner::Process> RankRunner::Launch(const v1::Assignment& assignment,
                                                       Phase phase) {
  ZEROD_ASSIGN_OR_RETURN(const Descriptor log, OpenLog(assignment, offer_.roots));
  const v1::RankId& id = assignment.rank();
  const std::string threads = absl::StrCat(assignment.threads());
  const char* module = assignment.script()         ? "zerod.rank"
                       : assignment.transformers() ? "zerod.hf.rank"
                                                   : nullptr;
  if (module != nullptr && !offer_.info.runs_scripts())
    return absl::PermissionDeniedError(kPythonIsNotAllowed);
  SubprocessOptions options{.argv = module != nullptr ? PythonCommand({"-m", module})
                                                      : RankCommand(offer_.info.rank_program()),
                            .environment = environment_,
                            .log = absl::StrCat("/proc/self/fd/", log.get()),
                            .ignored_signals = {SIGHUP, SIGINT, SIGTERM}};
  options.environment.insert({{kJobVariable, id.job_id()},
                              {kGenerationVariable, absl::StrCat(id.generation())},
                              {kRankVariable, absl::StrCat(id.rank())},
                              {kWarmVariable, ""},
                              {"OMP_NUM_THREADS", threads},
                              {"MKL_NUM_THREADS", threads}});
  std::string& token = options.environment.at(kTokenVariable);
  token = DeriveToken(token, RankScope(id));
  Process process{assignment, std::make_shared<std::atomic<Phase>>(phase)};
  Descriptor its_end;
  if (phase == Phase::kWarm) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
      return absl::ErrnoToStatus(errno, "cannot make a socket");
    process.signal = Descriptor(ends[0]);
    its_end = Descriptor(ends[1]);
    options.descriptors = {its_end.get()};
    options.environment[kWarmVariable] = absl::StrCat(its_end.get());
  }
  options.on_exit = [this, id, shared = process.phase](const ExitStatus& status) {
    if (shared->exchange(Phase::kEnded) != Phase::kRunning) return;
    const bool declined = status.code == kExitDeclined;
    on_exit_(id, declined ? status.last_line : DescribeRankExit(status), declined);
  };
  ZEROD_ASSIGN_OR_RETURN(process.child, Subprocess::Start(std::move(options)));
  return process;
}

// A process that is stuck in a driver or a dead file system outlasts SIGKILL, and keeps the
// device. The worker then leaves, so as not to look free.
void RankRunner::Kill(std::optional<Process>& process) {
  std::unique_ptr<Subprocess> child = process ? std::move(process->child) : nullptr;
  process.reset();
  if (!child) return;
  const pid_t pid = child->pid();
  std::optional<LeftoverFiles> none;
  std::optional<LeftoverFiles>& files = &process == &rank_ ? nccl_files_ : none;
  const std::future<void> gone = std::async(std::launch::async, [&] {
    if (files) files->Look();
    child.reset();
    files.reset();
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

}  // namespace zerod
