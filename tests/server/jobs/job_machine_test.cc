#include "server/jobs/job_machine.h"

#include <gtest/gtest.h>

#include <vector>

#include "tests/server/sample_job.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

using absl::Seconds;
using absl::StatusCode;
using Outcome = JobMachine::Outcome;

v1::HeartbeatRequest Beat(int64_t collective, std::string_view label, int64_t work = 0,
                          bool replaceable = false) {
  v1::HeartbeatRequest beat;
  beat.set_collective(collective);
  beat.set_collective_label(label);
  beat.set_work(work);
  beat.set_replaceable(replaceable);
  return beat;
}

class JobMachineTest : public testing::Test {
 protected:
  JobMachineTest() { StartGeneration(); }

  static JobMachine NewJob(int64_t steps = 1) {
    v1::Job job;
    job.set_id("1");
    *job.mutable_spec() = SampleSpec(steps);
    (*job.mutable_spec()->mutable_description())["stall_seconds"] = "60";
    return JobMachine::Create(job, Lease(), Instant()).value();
  }

  void StartGeneration() {
    std::vector<v1::WorkerId> workers(2);
    workers[0].set_name("a");
    workers[1].set_name("b");
    machine_.Commit(machine_.Start(workers), Instant());
  }

  // Returns the cause.
  std::string Recover(const Outcome& outcome) {
    machine_.Commit(outcome.value(), Instant());
    EXPECT_TRUE(machine_.recovering()) << machine_.status().reason();
    StartGeneration();
    return machine_.status().fault().cause();
  }

  v1::RankId Current(int rank) const { return SampleRank(rank, machine_.status().generation()); }

  v1::StepOrders Step(Instant now = Instant()) {
    const int64_t step = machine_.step() + 1;
    EXPECT_FALSE(machine_.Report(Current(0), SampleReport(0, step), now).value());
    const JobChange change =
        machine_.Report(Current(1), SampleReport(1, step), now).value().value();
    machine_.Commit(change, now);
    return change.step->orders();
  }

  void Lengthen() {
    machine_ = NewJob(/*steps=*/100);
    StartGeneration();
  }

  void JoinAll() {
    ASSERT_TRUE(machine_.Join(SampleRank(0), Seconds(1)).ok());
    ASSERT_TRUE(machine_.Join(SampleRank(1), Seconds(2)).ok());
  }

  Outcome Report(int rank, double loss = 1) {
    return machine_.Report(SampleRank(rank), SampleReport(rank, 1, loss), Seconds(7)).value();
  }

  absl::StatusOr<Outcome> Finish(int rank) {
    v1::FinishRankRequest request;
    *request.mutable_rank() = SampleRank(rank);
    return machine_.Finish(request);
  }

  JobMachine machine_ = NewJob();
};

TEST_F(JobMachineTest, ADecisionIsInForceOnlyOnceCommitted) {
  JoinAll();
  EXPECT_FALSE(Report(0, 1));
  EXPECT_FALSE(Report(0, 100));
  const JobChange change = Report(1, 2).value();
  EXPECT_EQ(change.step->decision().loss(), 3);
  EXPECT_EQ(change.step->seconds(), 5);
  EXPECT_EQ(machine_.step(), 0);
  machine_.Commit(change, Seconds(7));
  EXPECT_EQ(machine_.step(), 1);
  EXPECT_FALSE(Report(0));
  EXPECT_FALSE(Report(1));
}

TEST_F(JobMachineTest, ReportsThatMakeNoStepFailTheJob) {
  EXPECT_FALSE(Report(0));
  const JobChange change = *machine_.Report(SampleRank(1), SampleReport(0, 1), Instant()).value();
  EXPECT_EQ(change.status.state(), v1::JOB_STATE_FAILED);
  EXPECT_TRUE(absl::StrContains(change.status.reason(), "micro-batch 0"));
  EXPECT_FALSE(change.step);
}

TEST_F(JobMachineTest, AStaleGenerationChangesNothing) {
  EXPECT_FALSE(Report(0));
  Recover(machine_.WorkerLost(0, "is gone"));
  const v1::RankId stale = SampleRank(1);
  for (const absl::Status& status :
       {machine_.Join(stale, Instant()).status(), machine_.Heartbeat(stale), Finish(1).status(),
        machine_.Report(stale, SampleReport(1, 1), Instant()).status(),
        machine_.Fail(stale, absl::InternalError("")).status(),
        machine_.RankExited(stale, "").status()}) {
    EXPECT_TRUE(FailsWith(status, "generation 1 is stale", StatusCode::kAborted));
  }
  // The old generation's report does not count towards the new one's step.
  EXPECT_FALSE(machine_.Report(SampleRank(1, 2), SampleReport(1, 1), Instant()).value());
}

TEST_F(JobMachineTest, AJobSucceedsOnlyAfterItsLastStepAndEveryRanksFinish) {
  EXPECT_TRUE(FailsWith(Finish(0).status(), "0 of 1", StatusCode::kFailedPrecondition));
  Report(0);
  machine_.Commit(Report(1).value(), Instant());
  EXPECT_TRUE(absl::IsFailedPrecondition(
      machine_.Report(SampleRank(0), SampleReport(0, 2), Instant()).status()));
  EXPECT_FALSE(Finish(1).value());
  EXPECT_FALSE(Finish(1).value());
  EXPECT_FALSE(machine_.RankExited(SampleRank(1), "exited").value());
  EXPECT_FALSE(machine_.WorkerLost(1, "is gone"));
  EXPECT_TRUE(machine_.WorkerLost(0, "is gone"));
  EXPECT_EQ(Finish(0).value().value().status.state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(JobMachineTest, ALeaseRunsOutOnlyForTheSilent) {
  JoinAll();
  EXPECT_FALSE(machine_.Tick(Seconds(15)));
  ASSERT_TRUE(machine_.Heartbeat(SampleRank(0)).ok());
  EXPECT_EQ(Recover(machine_.Tick(Seconds(1))),
            "rank 1 on b is frozen: it sent no heartbeat for 15s (log: /out/logs/rank-1.log)");
}

TEST_F(JobMachineTest, ARankHasLongerToStart) {
  EXPECT_FALSE(machine_.Tick(Seconds(120)));
  EXPECT_TRUE(absl::StrContains(Recover(machine_.Tick(Seconds(1))), "within 2m"));
}

TEST_F(JobMachineTest, TimeInWhichTheCoordinatorSleptIsNotSilence) {
  JoinAll();
  EXPECT_FALSE(machine_.Tick(Lease().Listened(absl::Hours(8))));
}

TEST_F(JobMachineTest, TheLossOfAPeerWaitsForItsRootCause) {
  JoinAll();
  EXPECT_FALSE(machine_.Fail(SampleRank(0), absl::UnavailableError("a peer is gone")).value());
  EXPECT_FALSE(machine_.RankExited(SampleRank(0), "exited").value());
  EXPECT_FALSE(machine_.Tick(Seconds(5)));
  EXPECT_EQ(Recover(machine_.WorkerLost(1, "is gone")), "b is gone");
}

TEST_F(JobMachineTest, AFaultThatRepeatsFailsTheJobWithItsFirstRootCause) {
  EXPECT_FALSE(machine_.Fail(SampleRank(1), absl::UnavailableError("first")).value());
  EXPECT_TRUE(Recover(machine_.Fail(SampleRank(0), absl::UnavailableError("second")).value())
                  .starts_with("rank 1 on b lost a peer: first"));
  Recover(machine_.Fail(Current(0), absl::ResourceExhaustedError("out of memory")).value());
  ASSERT_TRUE(machine_.Join(Current(1), Instant()).ok());
  const v1::JobStatus status = machine_.WorkerLost(1, "is gone").value().status;
  EXPECT_EQ(status.state(), v1::JOB_STATE_FAILED);
  EXPECT_TRUE(status.reason().starts_with("rank 0 on a failed: out of memory")) << status.reason();
}

TEST_F(JobMachineTest, FaultsAtChangingStepsDoNotGoOnForEver) {
  Lengthen();
  for (int fault = 1; fault < JobMachine::kMaxFaultsBetweenCheckpoints; ++fault) {
    if (fault % 2 == 0) Step();
    Recover(machine_.WorkerLost(0, "is gone"));
  }
  Step();
  EXPECT_TRUE(absl::StrContains(machine_.WorkerLost(0, "is gone").value().status.reason(),
                                "10 faults with no checkpoint"));
}

TEST_F(JobMachineTest, AJobWithNoSettingSavesEveryTenMinutes) {
  Lengthen();
  EXPECT_FALSE(Step(Seconds(599)).save());
  EXPECT_TRUE(Step(Seconds(601)).save());
  EXPECT_FALSE(Step(Seconds(1200)).save());
  EXPECT_TRUE(Step(Seconds(1201)).save());
}

TEST_F(JobMachineTest, ARequestedSaveThatAFaultCutShortIsRepeated) {
  Lengthen();
  machine_.Commit(machine_.Save().value().value(), Instant());
  EXPECT_TRUE(Step().save());
  EXPECT_FALSE(Step().save());
  Recover(machine_.WorkerLost(0, "is gone"));
  EXPECT_TRUE(Step().save());
}

TEST_F(JobMachineTest, ALostWorkersReplacementIsWaitedForButNotForLong) {
  machine_.Commit(machine_.WorkerLost(0, "is gone").value(), Instant());
  machine_.SetPool({.free = 2});
  EXPECT_EQ(machine_.WorkersToStart(), 2);
  machine_.SetPool({.free = 1});
  machine_.Tick(Seconds(5));
  EXPECT_EQ(machine_.WorkersToStart(), 0);
  machine_.Tick(Seconds(1));
  EXPECT_EQ(machine_.WorkersToStart(), 1);
}

TEST_F(JobMachineTest, NoWaitMakesAJobGoOnBelowItsMinimum) {
  Lengthen();
  machine_.Commit(machine_.Resize(2, /*min_workers=*/2).value().value(), Instant());
  machine_.Commit(machine_.WorkerLost(0, "is gone").value(), Instant());
  machine_.SetPool({.free = 1});
  machine_.Tick(absl::Hours(1));
  EXPECT_EQ(machine_.WorkersToStart(), 0);
}

TEST_F(JobMachineTest, ARankThatHoldsUpACollectiveIsNamedOnceAndEndsNothing) {
  Lengthen();
  Step(Seconds(1));
  const auto pass_ten_seconds = [&] {
    EXPECT_TRUE(machine_.Heartbeat(Current(0), Beat(8, "gather h.3")).ok());
    EXPECT_TRUE(machine_.Heartbeat(Current(1), Beat(7, "gather h.2")).ok());
    return machine_.Tick(Seconds(10));
  };
  EXPECT_FALSE(pass_ten_seconds());
  const JobChange change = pass_ten_seconds().value();
  EXPECT_EQ(change.events.at(0).message(),
            "step 2 has stalled: rank 1 on b got no further than collective 7 (gather h.2), while "
            "rank 0 waits in collective 8 (gather h.3) (log: /out/logs/rank-1.log)");
  machine_.Commit(change, Instant());
  EXPECT_FALSE(pass_ten_seconds());
  EXPECT_EQ(machine_.Straggler().value().rank, 1);
  Step(Seconds(40));
  EXPECT_FALSE(machine_.Straggler());
}

TEST_F(JobMachineTest, OnlyARankThatDoesNoWorkAndWaitsForNoFileIsReplaced) {
  Lengthen();
  Step(Seconds(1));
  // Returns whether the generation has ended within so many seconds.
  int64_t work = 1;
  const auto ends = [&](int seconds, bool works, bool replaceable) {
    for (int second = 0; second < seconds && machine_.running(); ++second) {
      EXPECT_TRUE(machine_.Heartbeat(Current(0), Beat(8, "gather h.3", 1, true)).ok());
      EXPECT_TRUE(
          machine_.Heartbeat(Current(1), Beat(7, "gather h.2", works ? ++work : work, replaceable))
              .ok());
      if (const Outcome change = machine_.Tick(Seconds(1))) machine_.Commit(*change, Instant());
    }
    return !machine_.running();
  };
  EXPECT_FALSE(ends(1000, /*works=*/true, /*replaceable=*/true));
  EXPECT_FALSE(machine_.StandsStill());
  EXPECT_FALSE(ends(1000, /*works=*/false, /*replaceable=*/false));
  EXPECT_TRUE(machine_.StandsStill());
  EXPECT_FALSE(ends(1, /*works=*/true, /*replaceable=*/true));
  EXPECT_FALSE(ends(59, /*works=*/false, /*replaceable=*/true));
  EXPECT_TRUE(ends(1, /*works=*/false, /*replaceable=*/true));
  EXPECT_EQ(machine_.status().fault().cause(),
            "step 2 has stalled: rank 1 on b got no further than collective 7 (gather h.2), while "
            "rank 0 waits in collective 8 (gather h.3) (log: /out/logs/rank-1.log), for over 1m");
}

TEST(Pace, AStragglerIsSlowForEachMicroBatchAndNotJustBusier) {
  for (const size_t micro_batches : {1, 2}) {
    Pace pace(3);
    for (int step = 0; step < 5; ++step) {
      for (int rank = 0; rank < 3; ++rank) {
        v1::RankUsage usage;
        usage.set_compute_seconds(rank == 1 ? 2 : 1);
        pace.OnReport(rank, usage, rank == 1 ? micro_batches : 1);
      }
      pace.OnStep(step == 0 ? 60 : 2, /*tokens=*/100);
    }
    EXPECT_EQ(pace.tokens_per_second(), 50);
    EXPECT_EQ(pace.Slowest().value_or(Pace::Straggler()).rank,
              micro_batches == 1 ? std::optional(1) : std::nullopt);
  }
}

TEST(Pace, ARankWithFewerMicroBatchesThatWaitsForTheOthersIsNoStraggler) {
  Pace pace(2);
  for (int step = 0; step < 5; ++step) {
    for (const int micro_batches : {2, 1}) {
      v1::RankUsage usage;
      usage.set_compute_seconds(/*the update*/ 4 + micro_batches);
      pace.OnReport(2 - micro_batches, usage, micro_batches);
    }
    pace.OnStep(6, /*tokens=*/100);
  }
  EXPECT_FALSE(pace.Slowest());
}

TEST_F(JobMachineTest, WorkersThatArriveOneByOneMakeOneResize) {
  Lengthen();
  machine_.Commit(machine_.Resize(4).value().value(), Instant());
  machine_.SetPool({.free = 1});
  EXPECT_FALSE(Step().stop());
  machine_.SetPool({.free = 2});
  EXPECT_TRUE(Step().stop());
}

TEST_F(JobMachineTest, APauseWaitsOnlyIfThereIsAStepToSave) {
  Lengthen();
  EXPECT_EQ(machine_.Pause().value().value().status.state(), v1::JOB_STATE_PAUSED);
  Step();
  machine_.Commit(machine_.Pause().value().value(), Instant());
  EXPECT_TRUE(Step().stop());
  EXPECT_TRUE(absl::IsFailedPrecondition(machine_.Leave(Current(0), 2).status()));
}

class ScriptJobTest : public JobMachineTest {
 protected:
  ScriptJobTest() {
    v1::Job job;
    job.set_id("1");
    *job.mutable_spec() = ToProto(JobSpec{.workload = ScriptSpec{{"train.py"}, "/home"},
                                          .config_json = "{}",
                                          .out_dir = "/out",
                                          .workers = 2});
    job.mutable_spec()->set_min_workers(2);
    machine_ = JobMachine::Create(job, Lease(), Instant()).value();
    StartGeneration();
  }

  absl::StatusOr<Outcome> Begin(int64_t step, const std::string& config) const {
    v1::BeginTrainingRequest request;
    *request.mutable_rank() = Current(0);
    request.set_config_json(config);
    request.mutable_step_state()->set_step(step);
    request.mutable_step_state()->mutable_loss_scale()->set_scale(256);
    return machine_.BeginTraining(request);
  }

  void BeginAfter(int64_t step) {
    machine_.Commit(Begin(step, SampleSpec(1).config_json()).value().value(), Instant());
  }
};

TEST_F(ScriptJobTest, ItGoesOnFromTheStepThatItNames) {
  EXPECT_TRUE(absl::IsInvalidArgument(Begin(-1, SampleSpec(1).config_json()).status()));
  EXPECT_TRUE(FailsWith(Begin(0, R"({"train_batch_size": -1})").status(), "train_batch_size"));
  BeginAfter(7);
  EXPECT_FALSE(Step(Seconds(100000)).save());
  EXPECT_EQ(machine_.step(), 8);
  Recover(machine_.WorkerLost(0, "is gone"));
  EXPECT_EQ(machine_.step(), 8);
  BeginAfter(5);
  Step();
  EXPECT_EQ(machine_.step(), 6);
}

TEST_F(ScriptJobTest, ItCanOnlyBeCancelled) {
  for (const absl::Status& status :
       {machine_.Save().status(), machine_.Pause().status(), machine_.Resize(3).status(),
        machine_.SetLearningRate(0.1).status()}) {
    EXPECT_TRUE(FailsWith(status, "is a script", StatusCode::kFailedPrecondition));
  }
  EXPECT_EQ(machine_.Cancel().value().value().status.state(), v1::JOB_STATE_CANCELLED);
}

TEST_F(JobMachineTest, OnlyAScriptMayChangeItsConfigOrItsStep) {
  v1::BeginTrainingRequest request;
  *request.mutable_rank() = Current(0);
  EXPECT_TRUE(FailsWith(machine_.BeginTraining(request).status(), "is no script",
                        StatusCode::kFailedPrecondition));
}

}  // namespace
}  // namespace zerod
