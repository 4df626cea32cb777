#include "client/local/local_cluster.h"

#include <algorithm>
#include <csignal>
#include <optional>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "host/clock.h"
#include "job/prepare/train_options.h"
#include "rpc/access.h"
#include "rpc/conventions.h"
#include "rpc/job_status.h"

namespace zerod {
namespace {

// A dying process's output closes a moment before its status can be had.
constexpr absl::Duration kDying = absl::Seconds(2);
// For a worker to end its rank, which may have much memory to give back.
constexpr absl::Duration kLeaving = absl::Seconds(10);
// For the coordinator to tell its other callers, such as a `zerod wait`, how the job has ended.
constexpr absl::Duration kLastWords = absl::Seconds(2);
// More than the coordinator's attempts at a step, whose message says more.
constexpr int kMostDeaths = 5;

constexpr std::string_view kWorkerPrefix = "worker-";

std::string WorkerName(int index) { return absl::StrCat(kWorkerPrefix, index); }

std::string DeviceOf(const std::string& worker, int gpus) {
  if (gpus == 0) return "cpu";
  return absl::StrCat("cuda:", std::stoi(worker.substr(kWorkerPrefix.size())) % gpus);
}

std::string SeeLog(const Subprocess& process) {
  return absl::StrCat(" (log: ", process.log().native(), ")");
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(Options options) {
  std::unique_ptr<LocalCluster> cluster(new LocalCluster(std::move(options)));
  ZEROD_ASSIGN_OR_RETURN(cluster->endpoint_.token, RandomToken());
  ZEROD_ASSIGN_OR_RETURN(cluster->viewer_token_, RandomToken());
  ZEROD_ASSIGN_OR_RETURN(const Addresses bound,
                         cluster->StartServer({"127.0.0.1:0", "127.0.0.1:0"}));
  cluster->endpoint_.address = bound.calls;
  cluster->page_address_ = bound.page;
  for (int i = 0; i < cluster->options_.workers; ++i) {
    ZEROD_RETURN_IF_ERROR(cluster->StartWorker(WorkerName(i)));
  }
  cluster->supervisor_ = std::thread(&LocalCluster::Supervise, cluster.get());
  return cluster;
}

LocalCluster::~LocalCluster() {
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = changed_ = true;
    state = status_.state();
  }
  if (supervisor_.joinable()) supervisor_.join();
  // It would take the workers' end for a fault, and a worker may be waiting for one that is frozen.
  if (server_.process && (state == v1::JOB_STATE_RUNNING || server_.process->IsStopped())) {
    server_.process.reset();
  }
  for (const auto& [name, worker] : workers_) {
    if (!worker.process) continue;
    worker.process->Signal(SIGQUIT);
    worker.process->Signal(SIGCONT);
  }
  // Each Subprocess then kills what is left.
  for (const auto& [name, worker] : workers_) {
    if (worker.process) worker.process->Wait(kLeaving);
  }
  if (!server_.process || !HasEnded(state)) return;
  server_.process->Signal(kFinishSignal);
  server_.process->Wait(kLastWords);
}

void LocalCluster::Follow(const v1::JobStatus& status) {
  const absl::MutexLock lock(mutex_);
  status_ = status;
  changed_ = true;
}

absl::Status LocalCluster::Launch(Child& child, const std::string& name,
                                  std::vector<std::string> argv, std::vector<int> ignored_signals) {
  SubprocessOptions options{.argv = std::move(argv),
                            .environment = EndpointVariables(endpoint_),
                            .log = options_.logs / (name + ".log"),
                            .pipe_stdout = &child == &server_,
                            .ignored_signals = std::move(ignored_signals),
                            .on_exit = [this](const ExitStatus&) {
                              const absl::MutexLock lock(mutex_);
                              changed_ = true;
                            }};
  if (&child == &server_) options.environment[kViewerTokenVariable] = viewer_token_;
  child = {.deaths = child.deaths};
  ZEROD_ASSIGN_OR_RETURN(child.process, Subprocess::Start(std::move(options)));
  return absl::OkStatus();
}

// Returns the addresses that the server prints when it is ready.
absl::StatusOr<LocalCluster::Addresses> LocalCluster::StartServer(const Addresses& wanted) {
  ZEROD_RETURN_IF_ERROR(Launch(server_, "server",
                               {SiblingProgram("zerod-server"), "--state", options_.store,
                                "--listen", wanted.calls, "--http", wanted.page, "--lease",
                                absl::StrCat(absl::ToDoubleSeconds(options_.lease.length))},
                               {SIGHUP, SIGINT, SIGTERM}));
  const absl::StatusOr<std::string> calls = server_.process->ReadLine(options_.lease.start_up());
  const absl::StatusOr<std::string> url =
      calls.ok() ? server_.process->ReadLine(options_.lease.start_up()) : calls;
  if (url.ok()) {
    return Addresses{*calls,
                     std::string(absl::StripSuffix(absl::StripPrefix(*url, "http://"), "/"))};
  }
  const std::optional<ExitStatus> exit = server_.process->Wait(kDying);
  return absl::AbortedError(absl::StrCat("the coordinator did not start",
                                         exit ? ": it " + exit->Describe() : " in time",
                                         SeeLog(*server_.process)));
}

absl::Status LocalCluster::StartWorker(const std::string& name) {
  std::vector<std::string> argv = {SiblingProgram("zerod-worker"),
                                   "--coordinator",
                                   endpoint_.address,
                                   "--name",
                                   name,
                                   "--any-path",
                                   "--device",
                                   DeviceOf(name, options_.gpus),
                                   "--rank-program",
                                   options_.rank_program};
  // Asking would load LibTorch once more before the first step.
  if (!options_.registered) argv.emplace_back("--no-query");
  if (options_.runs_scripts) argv.emplace_back("--allow-python");
  return Launch(workers_[name], name, std::move(argv), {SIGHUP, SIGINT});
}

void LocalCluster::Supervise() {
  v1::JobStatus status;
  bool deserted = false;
  for (Instant before = SteadyNow();;) {
    const int64_t step = status.step_state().step();
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&changed_), options_.lease.interval());
      if (stopping_) return;
      changed_ = false;
      status = status_;
    }
    const Instant now = SteadyNow();
    const absl::Duration passed = options_.lease.Listened(now - std::exchange(before, now));
    const auto inspect = [&](Child& child, bool given_up) {
      if (status.step_state().step() > step) child.deaths = 0;
      KillIfFrozen(child, passed, given_up);
    };
    inspect(server_, /*given_up=*/false);
    for (auto& [name, worker] : workers_) {
      inspect(worker, status.state() == v1::JOB_STATE_RECOVERING &&
                          std::ranges::count(status.free_workers(), name) == 0);
    }

    absl::Status kept = ReplaceTheDead(status);
    if (kept.ok()) kept = MeetSize(status);
    if (!kept.ok()) {
      options_.on_failure(kept);
      return;
    }
    if (IsDeserted(status) && !std::exchange(deserted, true)) options_.on_deserted();
  }
}

// A worker that the coordinator has `given_up` on goes at once, so that its replacement is in time
// for the next generation. Killing it frees its rank's memory too.
void LocalCluster::KillIfFrozen(Child& child, absl::Duration passed, bool given_up) const {
  if (!child.process || !child.process->IsStopped()) {
    child.stopped = absl::ZeroDuration();
    return;
  }
  child.stopped += passed;
  if (!given_up && child.stopped <= options_.lease.length + options_.lease.interval()) return;
  child.frozen = true;
  child.process->Signal(SIGKILL);
}

absl::Status LocalCluster::ReplaceTheDead(const v1::JobStatus& job) {
  while (const std::optional<ExitStatus> exit = server_.process->Wait(absl::ZeroDuration())) {
    ZEROD_RETURN_IF_ERROR(Mourn(server_, "the coordinator", *exit));
    // A disk that a failing save has filled has room again a moment later.
    absl::SleepFor(options_.lease.interval() * (server_.deaths - 1));
    absl::Status status = StartServer({endpoint_.address, page_address_}).status();
    // One that died as it started gets another attempt.
    if (!status.ok() && !(server_.process && server_.process->Wait(absl::ZeroDuration()))) {
      return status;
    }
  }
  for (auto& [name, worker] : workers_) {
    // A queued job waits for all of its workers.
    const bool dispensable = job.start_time() > 0 && job.state() != v1::JOB_STATE_QUEUED &&
                             LiveWorkers() > (worker.live() ? 1 : 0);
    if (worker.rests_until && (!dispensable || SteadyNow() > *worker.rests_until)) {
      ZEROD_RETURN_IF_ERROR(StartWorker(name));
    }
    if (!worker.process) continue;
    const std::optional<ExitStatus> exit = worker.process->Wait(absl::ZeroDuration());
    if (!exit) continue;
    const bool drained = exit->signal == 0 && exit->code == 0;
    if (worker.retired || drained || exit->signal == SIGTERM) {
      worker = {};
      continue;
    }
    absl::Status worth_replacing = Mourn(worker, name, *exit);
    if (worth_replacing.ok()) {
      ZEROD_RETURN_IF_ERROR(StartWorker(name));
    } else if (dispensable) {
      const absl::Duration rest = options_.lease.first_back_off();
      options_.on_note(absl::StrCat(worth_replacing.message(), ". Starting it again in ",
                                    absl::FormatDuration(rest), "."));
      worker = {.deaths = worker.deaths, .rests_until = SteadyNow() + rest};
    } else {
      return worth_replacing;
    }
  }
  return absl::OkStatus();
}

// Says how the process ended, which only its parent knows. An error if it is not worth replacing.
absl::Status LocalCluster::Mourn(Child& child, const std::string& name,
                                 const ExitStatus& exit) const {
  const std::string what =
      absl::StrCat(name, " ", child.frozen ? "was frozen, and so was killed" : exit.Describe(),
                   SeeLog(*child.process));
  if (++child.deaths >= kMostDeaths) {
    return absl::AbortedError(
        absl::StrCat(what, ". It has died ", child.deaths, " times with no step between"));
  }
  options_.on_note(what + ". Starting it again.");
  return absl::OkStatus();
}

absl::Status LocalCluster::MeetSize(const v1::JobStatus& status) {
  if (std::exchange(resizes_met_, status.resizes()) != status.resizes()) {
    std::set<std::string> guests(status.free_workers().begin(), status.free_workers().end());
    for (const v1::WorkerId& member : status.members()) guests.insert(member.name());
    std::erase_if(guests, [this](const std::string& name) { return workers_.contains(name); });
    const int own = std::min<int>(status.wanted_workers() - std::ssize(guests), kMostLocalWorkers);
    for (int i = 0; LiveWorkers() < own; ++i) {
      const std::string name = WorkerName(i);
      if (!guests.contains(name) && !workers_[name].process)
        ZEROD_RETURN_IF_ERROR(StartWorker(name));
    }
  }
  if (status.state() != v1::JOB_STATE_RUNNING || status.members_size() < status.wanted_workers()) {
    return absl::OkStatus();
  }
  for (const std::string& name : status.free_workers()) {
    const auto spare = workers_.find(name);
    if (spare == workers_.end() || !spare->second.live()) continue;
    spare->second.retired = true;
    spare->second.process->Signal(SIGTERM);
  }
  return absl::OkStatus();
}

bool LocalCluster::IsDeserted(const v1::JobStatus& status) const {
  const bool queued = status.state() == v1::JOB_STATE_QUEUED;
  if (queued && status.start_time() == 0) {  // It never starts short-handed.
    const auto is_guest = [this](const std::string& name) { return !workers_.contains(name); };
    return LiveWorkers() + std::ranges::count_if(status.free_workers(), is_guest) <
           status.wanted_workers();
  }
  return (queued || status.state() == v1::JOB_STATE_RECOVERING) && LiveWorkers() == 0 &&
         status.free_workers().empty();
}

int LocalCluster::LiveWorkers() const {
  return static_cast<int>(
      std::ranges::count_if(workers_, [](const auto& worker) { return worker.second.live(); }));
}

}  // namespace zerod
