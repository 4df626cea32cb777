// A job's state machine among simulated ranks, on a simulated clock. Messages and replies are lost,
// repeated and delayed, the coordinator restarts, ranks outlive their generation, and people and
// other jobs interfere. Every other job replicates each step, and its workers' memory is simulated.

#include <google/protobuf/util/message_differencer.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "server/jobs/job_machine.h"
#include "tests/server/sample_job.h"

namespace zerod {
namespace {

using Outcome = JobMachine::Outcome;
using Tally = std::map<std::string, int>;

constexpr int64_t kSteps = 12;
constexpr int kMostWorkers = 3;
constexpr double kConfigsLr = 0.5;

enum class Call {
  kJoin,
  kReport,
  kCommit,
  kSaveFailed,
  kCopied,
  kCopyFailed,
  kLeave,
  kFinish,
  kBeat,
  kFail,
  kExit
};

struct Message {
  v1::RankId id;
  int world = 0;
  Call call = Call::kJoin;
  int64_t step = 0;
  absl::StatusCode code = absl::StatusCode::kInternal;  // Of kFail.
  size_t sender = 0;
};

// A rank is the call that it repeats until it has an answer.
struct Rank {
  Message call;
  bool alive = true;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Tally& tally)
      : random_(seed), tally_(tally), replicates_(seed % 2 == 0) {
    disk_.set_id("1");
    *disk_.mutable_spec() = SampleSpec(kSteps);
    disk_.mutable_spec()->set_checkpoint_every(4);
    disk_.mutable_spec()->set_checkpoint_seconds(20);
    disk_.mutable_spec()->set_min_workers(static_cast<int>(seed % 3));
    if (replicates_) (*disk_.mutable_spec()->mutable_description())["replicate_every"] = "1";
    Restart();
    disk_ = machine().job();
  }

  void Run() {
    for (int turn = 0; !machine().ended() && !testing::Test::HasFailure(); ++turn) {
      ASSERT_LT(turn, 20000) << "the job hangs: " << disk_.status().DebugString();
      chaos_ = turn < 1500;
      if (chaos_) Disturb();
      if (!chaos_ || OneIn(30)) Event([](JobMachine& m) { return m.Resume(); }).IgnoreError();
      Schedule();
      RanksSend();
      for (size_t n = network_.size() / 4 + 1; n > 0 && !network_.empty(); --n) DeliverOne();
      now_ += absl::Milliseconds(100);
      Event([](JobMachine& m) { return m.Tick(absl::Milliseconds(100)); }).IgnoreError();
    }
    ++tally_[v1::JobState_Name(disk_.status().state())];
    if (disk_.status().state() == v1::JOB_STATE_SUCCEEDED) {
      EXPECT_EQ(steps_.size(), kSteps);
    } else if (disk_.status().state() == v1::JOB_STATE_FAILED) {
      EXPECT_GE(disk_.status().recoveries(), JobMachine::kMaxAttempts - 1)
          << disk_.status().reason();
    }
  }

 private:
  JobMachine& machine() { return machines_[0]; }
  bool OneIn(uint64_t n) { return chaos_ && random_() % n == 0; }

  // The second machine is a control that never hears from a stale generation.
  void Restart() {
    machines_.assign(2, JobMachine::Create(disk_, Lease(), now_).value());
    ++tally_["restart"];
  }

  template <typename Function>
  absl::Status Event(const Function& event) {
    const absl::StatusOr<Outcome> outcome = event(machines_[0]);
    const absl::StatusOr<Outcome> control = event(machines_[1]);
    const auto text = [](const absl::StatusOr<Outcome>& o) {
      return o.ok() && *o ? (*o)->status.SerializeAsString() : o.status().ToString();
    };
    EXPECT_EQ(text(outcome), text(control)) << "a stale message has left a trace";
    if (!outcome.ok() || !*outcome) return outcome.status();
    if (OneIn(60)) {  // It dies before the write.
      Restart();
      return absl::UnavailableError("");
    }
    Store(**outcome);
    for (JobMachine& machine : machines_) machine.Commit(**outcome, now_);
    EXPECT_TRUE(google::protobuf::util::MessageDifferencer::Equals(machine().job(), disk_));
    return absl::OkStatus();
  }

  void Store(const JobChange& change) {
    const v1::JobStatus& before = disk_.status();
    const int64_t step = change.status.step_state().step();
    if (change.step) {
      EXPECT_TRUE(decided_.emplace(before.generation(), step).second) << "decided twice: " << step;
      EXPECT_TRUE(steps_.emplace(step, *change.step).second);
      EXPECT_EQ(before.stop_step(), 0);
      // Only this generation's reports, and each once.
      EXPECT_EQ(change.step->decision().loss(), 2 * Loss(before.generation(), step));
      EXPECT_EQ(change.step->decision().lr(), lrs_.at(step));
      if (lrs_.at(step) != kConfigsLr && step <= furthest_) ++tally_["lr replayed"];
      furthest_ = std::max(furthest_, step);
    }
    if (change.status.state() == v1::JOB_STATE_PAUSED) ++tally_["paused"];
    EXPECT_LE(change.status.evaluation().step(), step);
    for (const v1::JobEvent& event : change.events) {
      if (event.kind() == v1::JOB_EVENT_KIND_SAVE_FAILED && before.pause_wanted()) {
        failed_save_ = event.step();
      }
    }
    CheckReplica(change);
    if (change.drops_later_steps()) steps_.erase(steps_.upper_bound(step), steps_.end());
    if (change.checkpoints) *disk_.mutable_checkpoints() = *change.checkpoints;
    EXPECT_GE(change.status.generation(), before.generation());
    if (step < before.step_state().step()) {
      ++tally_["rolled back"];
      EXPECT_TRUE(change.status.generation() > before.generation() || !machine().running());
      EXPECT_EQ(change.status.repeated_steps() - before.repeated_steps(),
                before.step_state().step() - step);
      // A pause does not wait for a save that works.
      EXPECT_TRUE(change.status.recoveries() > before.recoveries() || change.checkpoints ||
                  (before.has_replica() && !change.status.has_replica()) ||
                  (before.stop_step() > 0 && failed_save_ == before.stop_step()))
          << "steps were lost with no fault";
    }
    if (before.stop_step() > 0 && change.status.stop_step() == 0) {
      ++tally_[change.ends_generation ? "stopped" : "went on"];
    }
    // The history has each step once, and ends in the job's state.
    EXPECT_EQ(std::ssize(steps_), step);
    if (step > 0) {
      EXPECT_EQ(steps_.at(step).decision().next().SerializeAsString(),
                change.status.step_state().SerializeAsString());
    }
    EXPECT_LE(disk_.checkpoints().kept_size(), disk_.spec().keep_checkpoints());
    for (const v1::Checkpoint& kept : disk_.checkpoints().kept()) {
      EXPECT_EQ(kept.path(), Path(steps_.at(kept.step_state().step())));
    }
    *disk_.mutable_status() = change.status;
  }

  // A job goes on only from what is really there, and from the newest of that.
  void CheckReplica(const JobChange& change) {
    const v1::JobStatus& before = disk_.status();
    const v1::Replica& replica = change.status.replica();
    const int64_t step = replica.step_state().step();
    if (change.status.has_replica()) {
      EXPECT_GT(step, change.status.checkpoint_step());
      EXPECT_EQ(steps_.at(step).generation(), replica.generation());
      EXPECT_EQ(std::ssize(copied_[{replica.generation(), step}]), steps_.at(step).workers());
    }
    if (change.step && replicates_ && before.replica_trouble().empty() &&
        before.start_step() < before.step_state().step() && !has_had_trouble_) {
      EXPECT_EQ(std::max(before.replica().step_state().step(), before.checkpoint_step()),
                before.step_state().step())
          << "more than a step is at risk";
    }
    if (!change.status.replica_trouble().empty() || change.status.stop_step() > 0)
      has_had_trouble_ = true;
    for (const v1::JobEvent& event : change.events) {
      if (event.kind() == v1::JOB_EVENT_KIND_STARTED) has_had_trouble_ = false;
      if (event.kind() != v1::JOB_EVENT_KIND_WENT_BACK) continue;
      EXPECT_EQ(event.step(), event.from_replica() ? step : change.status.checkpoint_step());
      if (event.from_replica()) {
        EXPECT_TRUE(IsHeld(replica));
        ++tally_[event.message().empty() ? "resized in memory" : "rolled back to a replica"];
      } else if (before.has_replica() && !absl::StrContains(event.message(), "cannot be read")) {
        EXPECT_FALSE(IsHeld(before.replica())) << "a whole replica was passed over";
        ++tally_["replica lost"];
      }
    }
  }

  bool IsHeld(const v1::Replica& replica) const {
    return std::ranges::all_of(replica.shards(), [&](const v1::ReplicaShard& shard) {
      return !dead_.contains(shard.worker().incarnation()) ||
             !dead_.contains(replica.shards(shard.partner()).worker().incarnation());
    });
  }

  // Each holder dies with even odds.
  void KillHolders() {
    const v1::Replica replica = disk_.status().replica();
    for (const v1::ReplicaShard& shard : replica.shards()) {
      if (!OneIn(2)) continue;
      dead_.insert(shard.worker().incarnation());
      while (!Event([&](JobMachine& m) { return m.HolderLost(shard.worker(), "is gone"); }).ok())
        continue;
    }
    if (replica.shards_size() == 0) return;
    while (!Event([](JobMachine& m) { return m.WorkerLost(0, "is gone"); }).ok()) continue;
  }

  static double Loss(int64_t generation, int64_t step) {
    return static_cast<double>(100 * generation + step);
  }
  static std::string Path(const v1::StepRecord& record) {
    return "/out/checkpoints/" + std::to_string(record.decision().loss());
  }

  void Disturb() {
    if (OneIn(80)) Restart();
    if (OneIn(100)) Event([](JobMachine& m) { return m.Save(); }).IgnoreError();
    if (OneIn(80)) {
      const int size = 1 + static_cast<int>(random_() % kMostWorkers);
      Event([size](JobMachine& m) { return m.Resize(size); }).IgnoreError();
    }
    if (OneIn(150)) Event([](JobMachine& m) { return m.Pause(); }).IgnoreError();
    if (OneIn(5000)) Event([](JobMachine& m) { return m.Cancel(); }).IgnoreError();
    if (OneIn(60)) ChangeLearningRate();
    if (OneIn(40)) {
      v1::Evaluation evaluation;
      evaluation.set_step(machine().step());
      const v1::RankId id = SampleRank(0, disk_.status().generation());
      Event([&](JobMachine& m) { return m.Evaluated(id, evaluation); }).IgnoreError();
    }
    if (OneIn(400)) Event([](JobMachine& m) { return m.WorkerLost(0, "is gone"); }).IgnoreError();
    if (OneIn(100)) KillHolders();
    if (ranks_.empty() || !OneIn(100)) return;
    Rank& victim = ranks_[ranks_.size() - 1 - random_() % std::min<size_t>(ranks_.size(), 4)];
    constexpr absl::StatusCode kCodes[] = {absl::StatusCode::kInternal, absl::StatusCode::kDataLoss,
                                           absl::StatusCode::kUnavailable};
    Message last = victim.call;
    last.call = OneIn(2) ? Call::kFail : Call::kExit;
    last.code = kCodes[random_() % std::size(kCodes)];
    network_.push_back(last);  // If it is lost, the rank looks frozen.
    victim.alive = false;
  }

  void ChangeLearningRate() {
    const LrJournal::Value lr =
        OneIn(4) ? LrJournal::Value() : 1 / static_cast<double>(3 + random_() % 100);
    if (!Event([&](JobMachine& m) { return m.SetLearningRate(lr); }).ok()) return;
    std::fill(lrs_.begin() + machine().step() + 1, lrs_.end(), lr.value_or(kConfigsLr));
  }

  void Schedule() {
    const int members = machine().running() ? machine().status().members_size() : 0;
    // Another job has some of the pool for a while, or waits for some of this one's workers.
    if (!chaos_ || OneIn(50)) taken_ = OneIn(2) ? static_cast<int>(random_() % kMostWorkers) : 0;
    const int min_workers = disk_.status().min_workers();
    const JobMachine::Pool pool{
        .free = std::max(kMostWorkers - members - taken_, 0),
        .surplus =
            min_workers > 0 && members > min_workers && members + taken_ > kMostWorkers ? 1 : 0};
    if (pool.surplus > 0) ++tally_["asked to shrink"];
    for (JobMachine& machine : machines_) machine.SetPool(pool);
    std::vector<v1::WorkerId> workers(machine().WorkersToStart());
    for (v1::WorkerId& worker : workers) worker.set_incarnation(++incarnations_);
    EXPECT_TRUE(workers.empty() || std::ssize(workers) >= min_workers);
    if (workers.empty() || !Event([&](JobMachine& m) { return Outcome(m.Start(workers)); }).ok())
      return;
    const int world = static_cast<int>(workers.size());
    for (int r = 0; r < world; ++r) {
      ranks_.push_back({.call = {.id = SampleRank(r, disk_.status().generation()),
                                 .world = world,
                                 .sender = ranks_.size()}});
    }
  }

  void RanksSend() {
    for (Rank& rank : ranks_) {
      if (rank.call.id.generation() < disk_.status().generation() && random_() % 20 == 0) {
        rank.alive = false;
      }
      if (!rank.alive || random_() % 2 == 0) continue;
      network_.push_back(rank.call);
      network_.push_back(rank.call);
      network_.back().call = Call::kBeat;
    }
  }

  void DeliverOne() {
    std::swap(network_[random_() % network_.size()], network_.back());
    const Message message = network_.back();
    if (!OneIn(4)) network_.pop_back();
    if (OneIn(5)) return;
    if (OneIn(10)) late_.push_back(message);
    Deliver(message);
    if (!late_.empty() && OneIn(10)) Deliver(late_[random_() % late_.size()]);
  }

  void Deliver(const Message& message) {
    const auto event = [&](JobMachine& machine) { return Handle(machine, message); };
    if (message.id.generation() != disk_.status().generation()) {
      ++tally_["stale"];
      EXPECT_TRUE(absl::IsAborted(event(machine()).status()));
      return;
    }
    const absl::Status status = Event(event);
    EXPECT_TRUE(status.ok() || absl::IsUnavailable(status) || machine().ended()) << status;
    Message& call = ranks_[message.sender].call;
    const bool awaited = call.call == message.call && call.step == message.step;
    if (status.ok() && awaited && machine().CheckRunning(call.id).ok() && !OneIn(5)) Answer(call);
  }

  absl::StatusOr<Outcome> Handle(JobMachine& machine, const Message& message) {
    const auto no_change = [](const absl::Status& status) {
      return status.ok() ? absl::StatusOr<Outcome>(Outcome()) : status;
    };
    const v1::RankId& id = message.id;
    const v1::StepRecord& record = history_[{id.generation(), message.step}];
    switch (message.call) {
      case Call::kJoin:
        return no_change(machine.Join(id, now_).status());
      case Call::kBeat:
        return no_change(machine.Heartbeat(id));
      case Call::kReport:
        return machine.Report(id, MakeReport(message), now_, {}, Offer());
      case Call::kCopied:
      case Call::kCopyFailed:
        return machine.Replicated(MakeCopy(message), record);
      case Call::kCommit:
        return machine.Saved(id, record, Path(record));
      case Call::kSaveFailed:
        return machine.SaveFailed(id, record, "the disk is full");
      case Call::kLeave:
        return machine.Leave(id, message.step);
      case Call::kFail:
        return machine.Fail(id, absl::Status(message.code, "a fault"));
      case Call::kExit:
        return machine.RankExited(id, "exited");
      case Call::kFinish:
        break;
    }
    v1::FinishRankRequest finish;
    *finish.mutable_rank() = id;
    return machine.Finish(finish);
  }

  std::optional<v1::ReplicaOffer> Offer() const {
    v1::ReplicaOffer offer;
    offer.set_due(true);
    return replicates_ ? std::optional(offer) : std::nullopt;
  }

  static v1::ReportReplicaRequest MakeCopy(const Message& message) {
    v1::ReportReplicaRequest copy;
    *copy.mutable_rank() = message.id;
    copy.set_step(message.step);
    copy.mutable_shard()->set_partner((message.id.rank() + 1) % message.world);
    if (message.call == Call::kCopyFailed) copy.set_failure("is out of memory");
    return copy;
  }

  static StepReport MakeReport(const Message& message) {
    StepReport report = SampleReport(0, message.step, 0, /*overflow=*/message.step % 5 == 0);
    report.losses.clear();
    for (int i = message.id.rank(); i < 2; i += message.world) {
      report.losses.push_back({i, Loss(message.id.generation(), message.step)});
    }
    return report;
  }

  // Moves the rank on to its next call, if the coordinator would answer this one now.
  void Answer(Message& call) {
    const bool copies = call.call == Call::kCopied || call.call == Call::kCopyFailed;
    if (call.call == Call::kFinish || (copies && call.step > disk_.status().replicated_step()) ||
        (call.call == Call::kReport && call.step > machine().step()) ||
        (call.call == Call::kLeave && call.step == disk_.status().stop_step())) {
      return;
    }
    if (call.call == Call::kJoin) call.step = machine().step();
    v1::StepRecord& record = history_[{call.id.generation(), call.step}];
    if (call.call == Call::kReport) record = steps_.at(call.step);
    if (call.call == Call::kReport && record.orders().replicate()) {
      call.call = OneIn(15) ? Call::kCopyFailed : Call::kCopied;
      if (call.call == Call::kCopied)
        copied_[{call.id.generation(), call.step}].insert(call.id.rank());
    } else if ((call.call == Call::kReport || copies) && record.orders().save() &&
               call.id.rank() == 0) {
      call.call = OneIn(4) ? Call::kSaveFailed : Call::kCommit;
    } else if (call.call != Call::kLeave && record.orders().stop()) {
      call.call = Call::kLeave;
    } else if (call.step == kSteps) {
      call.call = Call::kFinish;
    } else {
      call.call = Call::kReport;
      ++call.step;
    }
  }

  std::mt19937_64 random_;
  Tally& tally_;
  const bool replicates_;
  std::map<std::pair<int64_t, int64_t>, std::set<int>> copied_;  // By generation and step.
  uint64_t incarnations_ = 0;
  std::set<uint64_t> dead_;
  bool has_had_trouble_ = false;  // In this generation, a step may have gone without a replica.
  bool chaos_ = false;
  Instant now_;
  std::vector<JobMachine> machines_;
  v1::Job disk_;
  std::map<int64_t, v1::StepRecord> steps_;  // On the disk too.
  std::set<std::pair<int64_t, int64_t>> decided_;
  std::map<std::pair<int64_t, int64_t>, v1::StepRecord> history_;  // What the ranks were told.
  std::vector<double> lrs_ = std::vector<double>(kSteps + 1, kConfigsLr);  // Wanted, by step.
  int64_t furthest_ = 0;     // The latest step that any generation decided.
  int64_t failed_save_ = 0;  // The latest that failed while a pause was wanted.
  int taken_ = 0;
  std::deque<Rank> ranks_;
  std::vector<Message> network_;
  std::vector<Message> late_;
};

TEST(JobSimulation, NoStepHasTwoDecisionsAndNoStaleGenerationChangesAnything) {
  Tally tally;
  for (uint64_t seed = 1; seed <= 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation(seed, tally).Run();
  }
  for (const char* happened :
       {"restart", "stale", "rolled back", "stopped", "went on", "paused", "lr replayed",
        "asked to shrink", "rolled back to a replica", "resized in memory", "replica lost"}) {
    EXPECT_GT(tally[happened], 30) << happened;
  }
  EXPECT_GT(tally["JOB_STATE_SUCCEEDED"], 250);
}

}  // namespace
}  // namespace zerod
