// Whether a fault is the worker's or the job's, and who gets a worker that has had some.

#include <gmock/gmock.h>

#include <string>

#include "tests/server/cluster_fixture.h"

namespace zerod {
namespace {

class StandingsTest : public ClusterFixture {
 protected:
  bool Runs(const std::string& id) { return Status(id).state() == v1::JOB_STATE_RUNNING; }

  // -1 if the job does not run there.
  int RankOn(const std::string& id, const std::string& worker_prefix) {
    const v1::JobStatus status = Status(id);
    for (int rank = 0; Runs(id) && rank < status.members_size(); ++rank) {
      if (status.members(rank).name().starts_with(worker_prefix)) return rank;
    }
    return -1;
  }

  // Each rank on such a worker joins and dies, for as long as there is one. Returns how many did.
  int Crash(const std::string& id, const std::string& worker_prefix) {
    int deaths = 0;
    for (int rank = 0; (rank = RankOn(id, worker_prefix)) >= 0 && deaths < 100; ++deaths) {
      EXPECT_TRUE(Call(handlers::JoinGeneration, Text(Rank(id, rank))).ok());
      EXPECT_TRUE(Call(handlers::ReportRankExit, Text(Rank(id, rank), "how: 'crashed'")).ok());
    }
    return deaths;
  }

  std::string Aside(const std::string& name) {
    const v1::ListWorkersResponse pool = Call(handlers::ListWorkers, {}).value();
    for (const v1::Worker& worker : pool.workers()) {
      if (worker.id().name() == name) return worker.set_aside();
    }
    return "it is not connected";
  }
};

TEST_F(StandingsTest, ARetryGoesToAnotherWorker) {
  for (const char* name : {"bad", "good"}) Join(name);
  EXPECT_EQ(Crash(Submit(1, 1), "bad"), 1);
  EXPECT_EQ(RankOn("1", "good"), 0);
  EXPECT_EQ(Aside("bad"), "");
}

TEST_F(StandingsTest, AJobWaitsForABusyWorkerAndTriesTheBadOneEverMoreRarelyUntilItIsMended) {
  Join("good");
  Submit(1, 1);
  Join("bad");
  EXPECT_EQ(Crash(Submit(1, 1), "bad"), 2);
  EXPECT_THAT(Status("2").reason(), testing::HasSubstr("bad is set aside for"));
  EXPECT_THAT(Aside("bad"), testing::HasSubstr("2 faults, the last: rank 0 on bad crashed"));
  const auto ticks_until_tried = [&] {
    int ticks = 0;
    TickUntil([&] {
      Call(handlers::Heartbeat, Text(Rank("1", 0))).IgnoreError();
      return ++ticks > 0 && Runs("2");
    });
    return ticks;
  };
  const int first = ticks_until_tried();
  EXPECT_EQ(Crash("2", "bad"), 1);
  EXPECT_GT(ticks_until_tried(), 3 * first);
  StepAndSave("2");
  EXPECT_TRUE(Call(handlers::FailRank, Text(Rank("2", 0))).ok());
  EXPECT_TRUE(Runs("2"));
}

TEST_F(StandingsTest, AHostOfBadWorkersCostsAJobOneAttempt) {
  Join("good", "host: 'g'");
  Submit(1, 1);
  for (int i = 0; i < 8; ++i) Join(absl::StrCat("bad", i), "host: 'b'");
  EXPECT_EQ(Crash(Submit(1, 1), "bad"), 16);
  EXPECT_EQ(Status("2").fault().tries(), 1);
  ASSERT_TRUE(Call(handlers::CancelJob, Id("1")).ok());
  EXPECT_EQ(RankOn("2", "good"), 0);
}

TEST_F(StandingsTest, AJobThatDiesEverywhereFailsAndLeavesNoWorkerSetAside) {
  for (const char* name : {"a", "b"}) Join(name);
  EXPECT_EQ(Crash(Submit(1, 1), ""), 4);
  EXPECT_THAT(Status("1").reason(), testing::HasSubstr("attempted 3 times"));
  EXPECT_EQ(Aside("a") + Aside("b"), "");
  for (const char* name : {"c", "d", "e"}) Join(name);
  EXPECT_EQ(Crash(Submit(1, 1), ""), 3);
}

TEST_F(StandingsTest, OneJobsFaultsKeepNoOtherJobFromAWorker) {
  Join("busy");
  Submit(1, 1);
  Join("free");
  Crash(Submit(1, 1), "free");
  EXPECT_EQ(RankOn(Submit(1, 1), "free"), 0);
}

TEST_F(StandingsTest, AWorkerThatKeepsDyingIsBackedOffEvenUnderNewNames) {
  Join("good", "host: 'g'");
  Join("flap-0", "host: 'f'");
  Submit(1, 2);
  for (int i = 0; i < 2 * JobMachine::kMaxFaultsBetweenCheckpoints; ++i) {
    Step("1");
    Lose(absl::StrCat("flap-", i));
    Join(absl::StrCat("flap-", i + 1), "host: 'f'");
    ASSERT_TRUE(Runs("1")) << Status("1").reason();
  }
  EXPECT_EQ(Status("1").recoveries(), 2);
  EXPECT_THAT(Aside("flap-20"), testing::HasSubstr("flap-1 is gone"));
}

TEST_F(StandingsTest, AWorkerThatKeepsDyingFailsNoPreparation) {
  Join("good");
  for (const char* id : {"1", "2"}) {
    ASSERT_TRUE(Call(handlers::SubmitJob, Text("request_id: '", id, "' request { model: '/m' ",
                                               "data: '/d' out_dir: '/out/", id, "' }"))
                    .ok());
  }
  for (int i = 0; i < 2 * JobMachine::kMaxAttempts; ++i) {
    Join("flap");
    Lose("flap");
  }
  EXPECT_EQ(Status("2").state(), v1::JOB_STATE_QUEUED);
  EXPECT_EQ(Status("2").prepare_tries(), 1);
}

}  // namespace
}  // namespace zerod
