#include "server/job_machine.h"

#include <gtest/gtest.h>

#include <vector>

#include "tests/server/sample_job.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

using absl::Seconds;
using absl::StatusCode;
using Outcome = JobMachine::Outcome;

class JobMachineTest : public testing::Test {
 protected:
  JobMachineTest() { StartGeneration(); }

  static JobMachine NewJob() {
    v1::Job job;
    job.set_id("1");
    *job.mutable_spec() = SampleSpec(/*steps=*/1);
    return JobMachine::Create(job, Lease(), Instant()).value();
  }

  void StartGeneration() {
    std::vector<v1::WorkerId> workers(2);
    workers[0].set_name("a");
    workers[1].set_name("b");
    machine_.Commit(machine_.Start(workers), Instant());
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
  StartGeneration();
  const v1::RankId stale = SampleRank(1);
  for (const absl::Status& status :
       {machine_.Join(stale, Instant()), machine_.Heartbeat(stale), Finish(1).status(),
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
  EXPECT_EQ(machine_.Tick(Seconds(1)).value().status.reason(),
            "rank 1 on b is frozen: it sent no heartbeat for 15s (log: /out/logs/rank-1.log)");
}

TEST_F(JobMachineTest, ARankHasLongerToStart) {
  EXPECT_FALSE(machine_.Tick(Seconds(120)));
  EXPECT_TRUE(absl::StrContains(machine_.Tick(Seconds(1)).value().status.reason(), "within 2m"));
}

TEST_F(JobMachineTest, TimeInWhichTheCoordinatorSleptIsNotSilence) {
  JoinAll();
  EXPECT_FALSE(machine_.Tick(Lease().Listened(absl::Hours(8))));
}

TEST_F(JobMachineTest, AnEchoWaitsForItsCause) {
  JoinAll();
  EXPECT_FALSE(machine_.Fail(SampleRank(0), absl::UnavailableError("echo")).value());
  EXPECT_FALSE(machine_.RankExited(SampleRank(0), "exited").value());
  EXPECT_FALSE(machine_.Tick(Seconds(5)));
  machine_.Commit(machine_.WorkerLost(1, "is gone").value(), Instant());
  EXPECT_EQ(machine_.status().reason(), "b is gone");
  EXPECT_FALSE(machine_.Fail(SampleRank(1), absl::InternalError("later")).value());
}

TEST_F(JobMachineTest, WhenAllEchoTheFirstIsTheCause) {
  EXPECT_FALSE(machine_.Fail(SampleRank(1), absl::UnavailableError("first")).value());
  const Outcome outcome = machine_.Fail(SampleRank(0), absl::UnavailableError("second")).value();
  EXPECT_TRUE(outcome.value().status.reason().starts_with("rank 1 on b lost a peer: first"));
}

}  // namespace
}  // namespace zerod
