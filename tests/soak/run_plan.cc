// The job waits at each fault's step until the fault is ready. A fault is over, and counts, once
// its effect has been seen. A lease that runs out on a busy machine is one more fault to bear.

#include "tests/soak/run_plan.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "storage/files.h"
#include "storage/objects/s3.h"
#include "tests/soak/deployment.h"
#include "tests/soak/descendants.h"
#include "tests/support/blocked_output.h"
#include "tests/support/model_fixture.h"

namespace zerod::soak {
namespace {

namespace fs = std::filesystem;
using enum Action;
using enum JobView::State;

// A freeze takes this long to find, and a rank has eight times as long to start on a busy machine.
constexpr absl::Duration kLease = absl::Seconds(10);
constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();
// Before a job fails or gives up a worker. Some count only against a worker, and a lease that runs
// out at another step begins the job's count anew.
constexpr int kMostKills = 15;
constexpr char kOutput[] = "@(write|mkdir) */out/@(checkpoints|metrics.jsonl|.)*";
constexpr char kStore[] = "write */db/*.log";

void Set(Controls::Pattern& pattern, const std::string& text) {
  std::snprintf(pattern, sizeof pattern, "%s", text.c_str());
}

void Damage(const fs::path& checkpoint, int variant) {
  const fs::path file =
      checkpoint / (variant % 2 == 0 ? "shard-00000.safetensors" : "manifest.json");
  std::string bytes = ReadFile(file).value();
  // Not in a manifest's first bytes, which might then name a newer format.
  const size_t offset = bytes.size() / 2 + bytes.size() / 2 * variant / 1000;
  fs::remove(file);
  if (variant % 3 == 0) return;
  bytes[offset] ^= 1;
  if (variant % 3 == 1) bytes.resize(offset);
  if (!WriteNewFile(file, bytes).ok()) throw std::runtime_error("cannot write " + file.native());
}

pid_t Coordinator() {
  for (const auto& [pid, process] : Descendants()) {
    if (process.program == "zerod-server") return pid;
  }
  return 0;
}

class PlanRun {
 public:
  PlanRun(const Testbed& testbed, Deployment& deployment, std::ostream& trace)
      : testbed_(testbed), controls_(testbed.controls()), deployment_(deployment), trace_(trace) {}

  Tally Run(const std::vector<Fault>& faults) {
    for (size_t i = 0; i < faults.size(); ++i) {
      next_gate_ = i + 1 < faults.size() ? faults[i + 1].step : kNoLimit;
      AwaitGate();
      Thaw();
      trace_ << Describe(faults[i]) << std::flush;
      const bool took_effect = AwaitMoment(faults[i]) && Strike(faults[i]);
      trace_ << (took_effect ? "\n" : " (no effect)\n");
      if (took_effect) Count(faults[i].action);
    }
    AwaitGate();
    Thaw();
    return tally_;
  }

 private:
  void Count(Action action) { ++tally_[static_cast<int>(action)]; }

  bool Poll() {
    const std::optional<JobView> view = deployment_.Poll();
    if (!view) return false;
    job_ = *view;
    if (job_.state == kFailed && !may_fail_) throw std::runtime_error("failed: " + job_.error);
    return true;
  }

  // Returns false if the job ends first.
  bool AwaitJob(std::string_view what, const std::function<bool()>& done) {
    bool happened = false;
    Await(what, [&] {
      if (!Poll()) return false;
      happened = done();
      return happened || job_.ended();
    });
    return happened;
  }

  bool AtGate() const {
    const Controls::Rank& first = controls_.ranks[0];
    return job_.state == kRunning && job_.generation == first.generation &&
           first.step == controls_.gate;
  }

  void AwaitGate() {
    AwaitJob(absl::StrCat("the job is to go on from step ", job_.step), [&] { return AtGate(); });
  }

  // Returns false if the job gets to the gate, or ends, first.
  bool AwaitBeforeGate(std::string_view what, const std::function<bool()>& done) {
    return AwaitJob(what, [&] { return done() || AtGate(); }) && done();
  }

  bool AwaitNextGeneration() {
    return AwaitJob("the generation is to end", [&] { return job_.generation > generation_; });
  }

  void LetGo() {
    controls_.gate = next_gate_;
    controls_.tripwire = 0;
  }

  // Returns false if it does not come, as when there is no checkpoint to load or to delete.
  bool AwaitMoment(const Fault& fault) {
    generation_ = job_.generation;
    if (fault.moment == Moment::kBeforeStep) return true;
    if (fault.moment == Moment::kLoading && SignalDescendant(RankOf({}), SIGKILL)) Count(kKillRank);
    Set(controls_.tripwire_at, TripwireOf(fault));
    controls_.tripwire = Controls::kArmed;
    controls_.gate = next_gate_;
    Await("the moment is to come", [&] {
      return controls_.tripwire != Controls::kArmed || (Poll() && (AtGate() || job_.ended()));
    });
    generation_ = controls_.ranks[0].generation;
    pid_t armed = Controls::kArmed;
    return !controls_.tripwire.compare_exchange_strong(armed, 0);
  }

  pid_t RankOf(const Fault& fault) const {
    int ranks = 1;
    while (ranks < kMostWorkers && controls_.ranks[ranks].generation == generation_) ++ranks;
    return controls_.ranks[fault.rank % ranks].pid;
  }

  // 0 if its rank is gone.
  pid_t WorkerOf(const Fault& fault) const { return Descendants()[RankOf(fault)].parent; }

  // Returns whether the fault took effect.
  bool Strike(const Fault& fault) {
    switch (fault.action) {
      case kKillRank:
        return EndGeneration({RankOf(fault)}, SIGKILL);
      case kKillWorker:
        return EndGeneration({WorkerOf(fault)}, SIGKILL);
      case kKillTwoWorkers:
        return KillTwoWorkers(fault);
      case kStickRank:
        controls_.stuck_rank = RankOf(fault);
        LetGo();
        return AwaitNextGeneration();
      case kThrottleStore:
        return ThrottleStore();
      case kCutOffStore:
        return CutOffStore(fault);
      case kFreezeRank:
        return EndGeneration({RankOf(fault)}, SIGSTOP);
      case kFreezeWorker:
        return EndGeneration({RankOf(fault), WorkerOf(fault)}, SIGSTOP);
      case kKillCoordinator:
        return LoseCoordinator([](pid_t pid) { SignalDescendant(pid, SIGKILL); });
      case kFillStore:
        return LoseCoordinator([this](pid_t) { Fill(kStore, 1); });
      case kFreezeCoordinator:
        return FreezeCoordinator();
      case kKillEverything:
        deployment_.KillEverything();
        LetGo();
        AwaitNextGeneration();
        return true;
      case kTerminate:
      case kHangUp:
        deployment_.Terminate(WorkerOf(fault), fault.action == kHangUp ? SIGHUP : SIGTERM);
        LetGo();
        return AwaitBeforeGate("the ranks are to leave",
                               [&] { return job_.generation > generation_; });
      case kBlockOutput:
        return BlockOutput(fault);
      case kBreakWorker:
        return deployment_.HasSpareWorker() && BreakWorker(fault);
      case kFlapWorker:
        return deployment_.HasSpareWorker() && FlapWorker(fault);
      case kResize:
        deployment_.Resize(fault.workers);
        LetGo();
        return AwaitBeforeGate("the job is to resize", [&] {
          return job_.generation > generation_ && job_.workers == fault.workers;
        });
      case kPause:
        return PauseAndResume();
      case kFillDisk:
        return FillDisk();
      case kDamageCheckpoint:
        return DamageCheckpoint(fault);
      case kChangeModel:
        return ChangeModel(fault);
      case kKillUntilFailure:
        return KillUntilFailure(fault);
      case kFillAtTheEnd:
        return FillAtTheEnd();
    }
    return false;
  }

  bool EndGeneration(const std::vector<pid_t>& victims, int signal) {
    bool struck = true;
    for (const pid_t pid : victims) struck = SignalDescendant(pid, signal) && struck;
    if (signal == SIGSTOP) frozen_ = victims;
    LetGo();
    return struck && AwaitNextGeneration();
  }

  bool KillTwoWorkers(const Fault& fault) {
    const pid_t own = WorkerOf(fault);
    const pid_t partner = WorkerOf({.rank = fault.rank + 1});
    return EndGeneration({own, partner}, SIGKILL) && own != partner;
  }

  bool ThrottleStore() {
    FlakyLink& store = *testbed_.store();
    const int64_t before = store.refusals();
    store.Set(FlakyLink::Mode::kThrottling);
    LetGo();
    AwaitGate();
    store.Set(FlakyLink::Mode::kUp);
    return store.refusals() > before;
  }

  bool CutOffStore(const Fault& fault) {
    FlakyLink& store = *testbed_.store();
    store.Set(FlakyLink::Mode::kDown);
    LetGo();
    // A new generation waits for the store.
    AwaitJob("a save is to fail", [&] {
      return job_.settled_step >= fault.step || job_.generation > generation_ || AtGate();
    });
    const bool failed = job_.settled_step >= fault.step && job_.checkpoint_step < fault.step;
    if (fault.variant % 2 == 1 && EndGeneration({RankOf(fault)}, SIGKILL))
      absl::SleepFor(kLease / 2);
    store.Set(FlakyLink::Mode::kUp);
    return failed;
  }

  void Thaw() {
    for (const pid_t pid : std::exchange(frozen_, {})) SignalDescendant(pid, SIGCONT);
  }

  bool LoseCoordinator(const std::function<void(pid_t)>& cause) {
    const pid_t pid = Coordinator();
    if (pid != 0) cause(pid);
    LetGo();
    Await("the coordinator is to exit", [pid] { return !Descendants().contains(pid); });
    return pid != 0;
  }

  // For longer than a lease, so `train` replaces it.
  bool FreezeCoordinator() {
    const pid_t pid = Coordinator();
    const bool struck = SignalDescendant(pid, SIGSTOP);
    LetGo();
    absl::SleepFor(kLease * 1.5);
    SignalDescendant(pid, SIGCONT);
    return struck;
  }

  // The workers print as they join again, and `train` prints each step.
  bool BlockOutput(const Fault& fault) {
    std::list<BlockedOutput> pagers;
    for (const pid_t pid : deployment_.Printers()) pagers.emplace_back(pid);
    SignalDescendant(Coordinator(), SIGKILL);
    const bool struck = EndGeneration({RankOf(fault)}, SIGKILL);
    AwaitGate();
    // After a full disk, `train` completes its metrics only at its end.
    if (tally_[static_cast<int>(kFillDisk)] > 0) return struck;
    const std::string line = absl::StrCat("{\"step\": ", next_gate_ - 1, ",");
    AwaitJob("the metrics are to keep up", [&] {
      return absl::StrContains(ReadFile(testbed_.out() / "metrics.jsonl").value_or(""), line);
    });
    return struck;
  }

  bool BreakWorker(const Fault& fault) {
    controls_.broken_worker = WorkerOf(fault);
    const bool struck = EndGeneration({RankOf(fault)}, SIGKILL);
    AwaitGate();
    controls_.broken_worker = 0;
    return struck;
  }

  bool FlapWorker(const Fault& fault) {
    const std::string command = CommandLineOf(WorkerOf(fault));
    int kills = 0;
    for (pid_t worker = 0; !command.empty() && (worker = BusyWorker(command)) != 0; ++kills) {
      if (kills == kMostKills) throw std::runtime_error("a worker that keeps dying is still used");
      SignalDescendant(worker, SIGKILL);
      AwaitNextGeneration();
      AwaitGate();
      generation_ = job_.generation;
    }
    LetGo();
    return kills > 0;
  }

  // The one with that command line, if it has a rank. Otherwise 0.
  pid_t BusyWorker(const std::string& command) const {
    for (int rank = 0; rank < job_.workers; ++rank) {
      const pid_t worker = WorkerOf({.rank = rank});
      if (CommandLineOf(worker) == command) return worker;
    }
    return 0;
  }

  bool PauseAndResume() {
    deployment_.Pause();
    LetGo();
    const bool paused =
        AwaitBeforeGate("the job is to pause", [&] { return job_.state == kPaused; });
    deployment_.Resume();
    return paused;
  }

  void Fill(const char* pattern, int64_t refusals) {
    Set(controls_.full_at, pattern);
    controls_.refusals_made = 0;
    controls_.cut_short = false;
    controls_.refusals_left = refusals;
  }

  bool FillDisk() {
    Fill(kOutput, kNoLimit);
    LetGo();
    // A submitted job's new generation cannot start on a full disk.
    AwaitBeforeGate("the job is to go on", [&] { return job_.generation > generation_; });
    controls_.refusals_left = 0;
    return controls_.refusals_made > 0;
  }

  // The newest, and then the job has to roll back to it, which takes the loss of any replica.
  bool DamageCheckpoint(const Fault& fault) {
    Await("the coordinator is to answer", [&] { return Poll(); });
    const int64_t step = job_.checkpoint_step;
    const fs::path checkpoint = testbed_.out() / absl::StrCat("checkpoints/step-", step);
    if (step > 0) Damage(checkpoint, fault.variant);
    if (job_.has_replica) {
      if (KillTwoWorkers(fault)) Count(kKillTwoWorkers);
    } else if (EndGeneration({RankOf(fault)}, SIGKILL)) {
      Count(kKillRank);
    }
    const bool was_read = AwaitBeforeGate(
        "the job is to go on", [&] { return job_.state == kRunning && job_.start_step < step; });
    if (!was_read) fs::remove_all(checkpoint);  // Retention would leave it alone.
    return was_read;
  }

  // The job has a checkpoint by now, so it must need nothing from there, not even for its result.
  bool ChangeModel(const Fault& fault) {
    const fs::path moved = testbed_.dir() / "moved-model";
    fs::rename(testbed_.model(), moved);
    if (fault.variant % 2 == 0) {
      ModelFixture other = ModelFixture::Gpt2();
      other.config["n_embd"] = "16";
      other.config["n_head"] = "1";
      other.Write(testbed_.model());
    }
    const bool struck = EndGeneration({RankOf(fault)}, SIGKILL);
    AwaitGate();
    fs::remove_all(testbed_.model());
    fs::rename(moved, testbed_.model());
    return struck;
  }

  bool KillUntilFailure(const Fault& fault) {
    may_fail_ = true;
    for (int kills = 0; kills < kMostKills && !job_.ended(); ++kills) {
      generation_ = job_.generation;
      SignalDescendant(RankOf(fault), SIGKILL);
      if (AwaitNextGeneration()) AwaitGate();
    }
    LetGo();
    return RunAgainAfter(absl::StrCat(". Step ", fault.step, " was attempted 3 times"));
  }

  // Neither the last checkpoint nor the result fits, so the ranks have to wait for room.
  bool FillAtTheEnd() {
    Fill(kOutput, kNoLimit);
    LetGo();
    const bool held = AwaitJob("the ranks are to keep the result", [&] {
      return absl::StrContains(ReadFile(testbed_.out() / "logs/rank-0.log").value_or(""),
                               "the result could not be written");
    });
    controls_.refusals_left = 0;
    return held;
  }

  bool RunAgainAfter(const std::string& error) {
    if (job_.state != kFailed || !absl::StrContains(job_.error, error)) {
      throw std::runtime_error(
          absl::StrCat("the job should fail with '", error, "', and has '", job_.error, "'"));
    }
    may_fail_ = false;
    deployment_.RunAgain();
    return true;
  }

  const Testbed& testbed_;
  Controls& controls_;
  Deployment& deployment_;
  std::ostream& trace_;
  Tally tally_{};
  JobView job_;             // As last seen.
  int64_t generation_ = 0;  // That the fault strikes.
  int64_t next_gate_ = 0;
  bool may_fail_ = false;
  std::vector<pid_t> frozen_;
};

}  // namespace

Tally RunPlan(const Plan& plan, const Workload& workload, const fs::path& dir, int store_port,
              std::ostream& trace) {
  trace << Describe(plan) << '\n';
  const Testbed testbed(dir, plan.in_store ? store_port : 0);
  testbed.controls().gate = plan.faults.at(0).step;
  fs::copy(workload.model(), testbed.model());
  const DeploymentOptions options{workload.Flags(plan, testbed.model()), plan.stage, plan.workers,
                                  kLease};
  const std::unique_ptr<Deployment> deployment =
      plan.on_cluster ? Deployment::Cluster(testbed, options, workload.dir())
                      : Deployment::Train(testbed, options);
  const Tally tally = PlanRun(testbed, *deployment, trace).Run(plan.faults);
  deployment->ShutDown();
  testbed.RequireNoLeftovers();
  if (plan.in_store) {
    for (const auto& [name, value] : StoreVariables(store_port, dir / "cache"))
      setenv(name.c_str(), value.c_str(), 1);
    UseS3();
    if (const absl::Status copied = CopyFolder(testbed.out(), dir / "out"); !copied.ok())
      throw std::runtime_error(copied.ToString());
  }
  workload.RequireUndisturbedResult(plan, dir / "out");
  return tally;
}

}  // namespace zerod::soak
