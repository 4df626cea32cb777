// Several jobs on one pool, and what people ask of them.

#include <gmock/gmock.h>

#include <filesystem>
#include <string>
#include <vector>

#include "rpc/conventions.h"
#include "tests/server/cluster_fixture.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

class QueueTest : public ClusterFixture {
 protected:
  void JoinAll(const std::vector<std::string>& names) {
    for (const std::string& name : names) Join(name);
  }
  absl::Status SetLr(const std::string& change) {
    return Call(handlers::SetLearningRate, Text("job_id: '1' ", change)).status();
  }
  std::vector<double> LearningRates(int steps) {
    std::vector<double> rates(steps);
    for (double& rate : rates) rate = Step("1").decision().lr();
    return rates;
  }
};

TEST_F(QueueTest, AnElasticJobMakesRoomAndGrowsBackWithNoStepLost) {
  JoinAll({"a", "b", "c"});
  EXPECT_EQ(Status(Submit(1, 3)).members_size(), 3);
  EXPECT_EQ(Status(Submit(2, 2)).reason(),
            "waiting for workers: it needs 2, and the pool has 0 free; 3 taken by job 1");
  EXPECT_TRUE(Step("1").orders().stop());
  EXPECT_EQ(Status("1").members_size(), 1);
  EXPECT_EQ(Instructions("c").assignment().rank().job_id(), "2");
  EXPECT_FALSE(Step("1").orders().stop());

  ASSERT_TRUE(Call(handlers::CancelJob, Id("2")).ok());
  EXPECT_FALSE(Instructions("c").has_assignment());
  Step("1");
  EXPECT_EQ(Status("1").members_size(), 3);
  EXPECT_EQ(Status("1").step_state().step(), 3);
  EXPECT_EQ(Status("1").recoveries(), 0);
}

TEST_F(QueueTest, ThreadsThatNobodyChoseFollowTheBusyWorkersOfAHost) {
  const std::string host = "host: 'h' threads: 12";
  v1::SubmitJobRequest request = WithSpec(1, 2);
  request.mutable_spec()->set_threads(12);
  (*request.mutable_spec()->mutable_description())["most_threads"] = "12";
  Join("a", host);
  ASSERT_TRUE(Call(handlers::SubmitJob, request).ok());
  EXPECT_EQ(Instructions("a").assignment().threads(), 12);

  v1::SubmitJobRequest chosen = WithSpec(1, 1);
  chosen.mutable_spec()->set_threads(99);
  ASSERT_TRUE(Call(handlers::SubmitJob, chosen).ok());
  for (const char* name : {"b", "c", "idle"}) Join(name, host);
  Step("1");
  EXPECT_EQ(Instructions("b").assignment().threads(), 99);
  EXPECT_EQ(Call(handlers::JoinGeneration, Text(Rank("1", 1))).value().spec().threads(), 4);
  Restart();
  Join("a", host);
  EXPECT_EQ(Instructions("a").assignment().threads(), 4);
  EXPECT_EQ(Call(handlers::SubmitJob, request).value().job().id(), "1");

  ASSERT_TRUE(Call(handlers::CancelJob, Id("2")).ok());
  ASSERT_TRUE(Call(handlers::ResizeJob, Text("job_id: '1' workers: 1")).ok());
  Step("1");
  EXPECT_EQ(Instructions("a").assignment().threads(), 12);
}

TEST_F(QueueTest, AJobGetsOnlyWorkersThatCanRunItAndNamesWhatTheOthersLack) {
  Join("a", "roots: '/outside' roots: '/model' roots: '/tokens'");
  EXPECT_THAT(Status(Submit(2, 2)).reason(),
              HasSubstr("1 cannot run it: a has no --root that holds /out/1"));
  Join("b", "only_registered: true");
  Join("c", "read_roots: '/' roots: '/elsewhere'");
  Join("d", "read_roots: '/' roots: '/out/' host: 'one'");
  EXPECT_THAT(Status("1").reason(), HasSubstr("has 1 free; 3 cannot run it"));
  Join("e", "host: 'two'");
  EXPECT_EQ(Status("1").members(0).name(), "d");
  EXPECT_EQ(Call(handlers::JoinGeneration, Text(Rank("1", 1))).value().local_rank(), 0);

  // The worker has the last word, and that is no fault.
  ASSERT_TRUE(
      Call(handlers::ReportRankExit, Text(Rank("1", 1), "declined: true how: 'did not start'"))
          .ok());
  EXPECT_THAT(Status("1").reason(), HasSubstr("it needs 2, and the pool has 1 free; 4 cannot"));
  EXPECT_EQ(Status("1").recoveries(), 0);
}

TEST_F(QueueTest, OneJobsFailureHarmsNeitherTheOthersNorItsWorkers) {
  JoinAll({"a", "b"});
  for (int i = 0; i < 3; ++i) Submit(1, 1);
  Step("2");
  ASSERT_TRUE(Call(handlers::FailRank, Text(Rank("1", 0), "code: 3 message: 'a bad row'")).ok());
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_FAILED);
  EXPECT_GE(Status("1").end_time(), Status("1").start_time());
  EXPECT_GT(Status("1").start_time(), 0);
  EXPECT_EQ(Instructions("a").assignment().rank().job_id(), "3");
  EXPECT_EQ(Step("2").decision().next().step(), 2);
  EXPECT_EQ(Status("2").generation(), 1);
}

TEST_F(QueueTest, AJobBelowItsMinimumLetsOthersUseItsWorkersAfterAWhile) {
  JoinAll({"a", "b"});
  Submit(2, 2);
  Submit(1, 1);
  Lose("b");
  EXPECT_EQ(Status("2").state(), v1::JOB_STATE_QUEUED);
  TickUntil([&] { return Status("2").state() == v1::JOB_STATE_RUNNING; });
  EXPECT_THAT(Status("1").reason(), HasSubstr("it needs 2"));
}

TEST_F(QueueTest, AHostWhoseWorkersAreFoundDeadOneByOneIsOneFault) {
  constexpr int kOnHost = 2 * JobMachine::kMaxFaultsBetweenCheckpoints;
  for (int i = 0; i <= kOnHost; ++i) Join(absl::StrCat(i));
  Submit(1, 1);
  Step("1");
  for (int i = 0; i < kOnHost; ++i) Lose(Status("1").members(0).name());
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(Status("1").recoveries(), 1);
}

TEST_F(QueueTest, AJobIsNotStartedOnAWorkerThatFrozeWithItsOwn) {
  JoinAll({"a", "b", "c", "d"});
  Submit(1, 1);
  workers_.clear();  // They send no more heartbeats.
  TickUntil([&] { return Status("1").state() != v1::JOB_STATE_RUNNING; });
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_RECOVERING);
  EXPECT_EQ(Status("1").generation(), 2);
}

TEST_F(QueueTest, AWorkerThatFreezesAHeartbeatAfterItsRankIsOneFault) {
  Join("a");
  Submit(1, 1);
  Step("1");
  int ticks = 0;
  TickUntil([&] { return ++ticks > 2; });
  workers_.clear();
  TickUntil([&] { return Call(handlers::ListWorkers, {}).value().workers().empty(); });
  EXPECT_THAT(Status("1").fault().cause(), testing::StartsWith("a is frozen"));
  EXPECT_EQ(Status("1").recoveries(), 1);
  EXPECT_EQ(Status("1").generation(), 2);
}

TEST_F(QueueTest, WorkersThatKeepDyingBeforeTheirRanksJoinFailTheJobAtLast) {
  Submit(1, 1);
  for (int i = 0; i < JobMachine::kMaxFaultsBetweenCheckpoints; ++i) {
    Join("a");
    ASSERT_EQ(Status("1").state(), v1::JOB_STATE_RUNNING) << i;
    Lose("a");
  }
  EXPECT_THAT(Status("1").reason(), HasSubstr("10 faults with no checkpoint"));
}

TEST_F(QueueTest, AWorkerThatDeclinedIsAskedAgainEverMoreRarelyAndOnResume) {
  Join("a");
  Submit(1, 1);
  const auto decline = [&] {
    EXPECT_TRUE(Call(handlers::ReportRankExit, Text(Rank("1", 0), "declined: true")).ok());
    EXPECT_THAT(Status("1").reason(), HasSubstr("1 cannot run it"));
  };
  const auto ticks_until_asked = [&] {
    decline();
    int ticks = 0;
    TickUntil([&] { return ++ticks > 0 && Status("1").state() == v1::JOB_STATE_RUNNING; });
    return ticks;
  };
  const int first = ticks_until_asked();
  EXPECT_GT(ticks_until_asked(), 3 * first);
  decline();
  ASSERT_TRUE(Call(handlers::PauseJob, Id("1")).ok());
  EXPECT_EQ(Call(handlers::ResumeJob, Id("1")).value().status().state(), v1::JOB_STATE_RUNNING);
}

TEST_F(QueueTest, AJobFailsOnceNoHostHasItsFiles) {
  for (const char* name : {"a", "b"}) Join(name, absl::StrCat("host: '", name, "'"));
  Submit(1, 1);
  for (const v1::JobState then : {v1::JOB_STATE_RUNNING, v1::JOB_STATE_FAILED}) {
    const Text missing(Rank("1", 0), "declined: true how: \"/tokens", kNotOnHost, "\"");
    ASSERT_TRUE(Call(handlers::ReportRankExit, missing).ok());
    EXPECT_EQ(Status("1").state(), then);
  }
  EXPECT_THAT(Status("1").reason(), HasSubstr("b: /tokens is not on"));
}

TEST_F(QueueTest, RanksAreInTheOrderOfTheirHostsAndGpus) {
  Join("a", "host: 'two' device_name: 'cuda:0' gpu_number: 5");
  Join("b", "host: 'one' device_name: 'cuda:10'");
  Join("c", "host: 'two' device_name: 'cuda:0' gpu_number: 4");
  Join("d", "host: 'one' device_name: 'cuda:2'");
  const v1::JobStatus status = Status(Submit(4, 4));
  std::string order;
  for (const v1::WorkerId& member : status.members()) order += member.name();
  EXPECT_EQ(order, "dbca");
  EXPECT_THAT(status.local_ranks(), ElementsAre(0, 1, 0, 1));
}

TEST_F(QueueTest, AWorkerOfTheFirstReleaseJoinsAndOneOfALaterThanTheCoordinatorsDoesNot) {
  Join("old", "version: '0.1.0'");
  const Text later("worker { name: 'new' } info { version: '99.0.0' }");
  EXPECT_TRUE(FailsWith(Read(coordinator_->Open(handlers::RegisterWorker, later)).status(),
                        "upgrade the coordinator", StatusCode::kFailedPrecondition));
}

TEST_F(QueueTest, AJobsTextCannotForgeALineOfTheLog) {
  Join("a");
  Submit(1, 1);
  testing::internal::CaptureStderr();
  EXPECT_TRUE(
      Call(handlers::FailRank, Text(Rank("1", 0), R"(message: 'é\nb joined\033[2J\xc2\x9b.')"))
          .ok());
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(R"(é\nb joined\x1b[2J\xc2\x9b.)"));
}

TEST_F(QueueTest, APauseFreesTheWorkersAndKeepsTheJobsPositionInTheQueue) {
  JoinAll({"a", "b"});
  for (int i = 0; i < 3; ++i) Submit(2, 2);
  Step("1");
  ASSERT_TRUE(Call(handlers::PauseJob, Id("1")).ok());
  Step("1");
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_PAUSED);
  EXPECT_EQ(Status("2").state(), v1::JOB_STATE_RUNNING);
  ASSERT_TRUE(Call(handlers::ResizeJob, Text("job_id: '1' workers: 1")).ok());
  for (int repeat = 0; repeat < 2; ++repeat) {
    EXPECT_EQ(Call(handlers::ResumeJob, Id("1")).value().status().state(), v1::JOB_STATE_QUEUED);
  }
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_TRUE(Call(handlers::CancelJob, Id("2")).ok());
  EXPECT_EQ(Status("1").members_size(), 1);
  EXPECT_EQ(Step("1").decision().next().step(), 3);
  EXPECT_EQ(Status("3").state(), v1::JOB_STATE_QUEUED);
  EXPECT_TRUE(absl::IsFailedPrecondition(Call(handlers::ResumeJob, Id("2")).status()));
}

TEST_F(QueueTest, ADrainedWorkerLeavesOnceItsJobHasSaved) {
  JoinAll({"a", "b"});
  Submit(1, 2);
  EXPECT_TRUE(absl::IsNotFound(Call(handlers::DrainWorker, Text("name: 'c'")).status()));
  ASSERT_TRUE(Call(handlers::DrainWorker, Text("name: 'a'")).ok());
  EXPECT_TRUE(Instructions("a").draining() && Instructions("a").has_assignment());
  EXPECT_TRUE(Call(handlers::ListWorkers, {}).value().workers(0).draining());
  Step("1");
  Instructions("a");
  EXPECT_EQ(workers_["a"].end, EndOfStream());
  EXPECT_EQ(Status("1").members(0).name(), "b");
  EXPECT_EQ(Status("1").checkpoint_step(), 1);
  EXPECT_EQ(Status("1").recoveries(), 0);
}

TEST_F(QueueTest, ANewLearningRateComesAtTheSameStepAfterARollbackAndIsSavedOnlyOnceReached) {
  JoinAll({"a", "b"});
  Submit(2, 2);
  EXPECT_THAT(LearningRates(2), ElementsAre(0.5, 0.5));
  ASSERT_TRUE(SetLr("lr: 0.1").ok());
  EXPECT_THAT(LearningRates(1), ElementsAre(0.1));
  ASSERT_TRUE(SetLr("follow_schedule: true").ok());
  const int64_t events = Status("1").events();
  ASSERT_TRUE(SetLr("follow_schedule: true").ok());
  EXPECT_EQ(Status("1").events(), events);
  ASSERT_TRUE(Call(handlers::FailRank, Text(Rank("1", 0))).ok());
  Restart();

  EXPECT_THAT(LearningRates(2), ElementsAre(0.5, 0.5));
  ASSERT_TRUE(Call(handlers::SaveJob, Id("1")).ok());
  const v1::ReportStepResponse third = Step("1");
  EXPECT_EQ(third.decision().lr(), 0.1);
  EXPECT_EQ(third.orders().lr_journal(), "3=0.1");
  EXPECT_THAT(LearningRates(1), ElementsAre(0.5));
  for (const char* wrong : {"", "lr: -1", "lr: nan", "lr: inf", "follow_schedule: false"}) {
    EXPECT_TRUE(FailsWith(SetLr(wrong), "lr")) << wrong;
  }
}

TEST_F(QueueTest, AJobInheritsItsLearningRateToTheBit) {
  JoinAll({"a", "b"});
  v1::SubmitJobRequest request = WithSpec(2, 2);
  request.mutable_inheritance()->set_lr_journal("2=0.3,1=0.2");
  EXPECT_TRUE(FailsWith(Call(handlers::SubmitJob, request).status(), "lr_journal"));
  LrJournal journal;
  journal.Set(2, 1.0 / 3);
  request.mutable_inheritance()->set_lr_journal(journal.Format());
  ASSERT_TRUE(Call(handlers::SubmitJob, request).ok());
  EXPECT_THAT(LearningRates(2), ElementsAre(0.5, 1.0 / 3));
}

TEST_F(QueueTest, TheStatusShowsTheLatestStepAndForgetsWhatIsVoided) {
  JoinAll({"a", "b"});
  EXPECT_FALSE(Status(Submit(2, 2)).progress().has_loss());
  StepAndSave("1");
  Step("1");
  ASSERT_TRUE(
      Call(handlers::ReportEvaluation, Text(Rank("1", 0), "evaluation { step: 2 loss: 7 }")).ok());
  const v1::JobStatus status = Status("1");
  EXPECT_EQ(status.progress().loss(), 4);
  EXPECT_EQ(status.evaluation().loss(), 7);
  EXPECT_DOUBLE_EQ(status.progress().tokens_per_second() * status.progress().seconds_per_step(),
                   20);
  EXPECT_DOUBLE_EQ(status.progress().seconds_left(), 98 * status.progress().seconds_per_step());
  EXPECT_EQ(status.ranks(1).usage().memory_bytes(), 101);
  EXPECT_EQ(Call(handlers::ListWorkers, {}).value().workers(1).rank().usage().memory_bytes(), 101);
  Lose("b");
  EXPECT_EQ(Status("1").progress().loss(), 2);
  EXPECT_FALSE(Status("1").has_evaluation());
}

TEST_F(QueueTest, PagesGiveEachJobOnceWhileOthersArrive) {
  for (int i = 0; i < 5; ++i) Submit(1, 1);
  ASSERT_TRUE(Call(handlers::CancelJob, Id("4")).ok());
  Restart();
  std::vector<std::string> ids;
  v1::ListJobsRequest request = Text("page_size: 2 only_active: true");
  do {
    const v1::ListJobsResponse page = Call(handlers::ListJobs, request).value();
    EXPECT_EQ(page.jobs_size(), 2);
    for (const v1::Job& job : page.jobs()) ids.push_back(job.id() + job.spec().config_json());
    request.set_page_token(page.next_page_token());
    Submit(1, 1);
  } while (!request.page_token().empty());
  EXPECT_THAT(ids, ElementsAre("5", "3", "2", "1"));
  EXPECT_EQ(Call(handlers::ListJobs, {}).value().jobs(3).status().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_TRUE(FailsWith(Call(handlers::ListJobs, Text("page_token: '99'")).status(), "page_token"));
}

TEST_F(QueueTest, TwoJobsCannotShareAnOutFolder) {
  Submit(1, 1);
  v1::SubmitJobRequest request = WithSpec(1, 1);
  for (const char* out : {"/out/1", "/out//x/../1/", "/out/1/inner", "/out"}) {
    request.mutable_spec()->set_out_dir(out);
    EXPECT_TRUE(FailsWith(Call(handlers::SubmitJob, request).status(), "job 1 has not ended",
                          StatusCode::kFailedPrecondition))
        << out;
  }
  ASSERT_TRUE(Call(handlers::CancelJob, Id("1")).ok());
  request.mutable_spec()->set_out_dir("/out/1");
  EXPECT_TRUE(Call(handlers::SubmitJob, request).ok());
  request = WithSpec(1, 1);
  request.mutable_spec()->set_out_dir("/out/10");
  EXPECT_TRUE(Call(handlers::SubmitJob, request).ok());
}

TEST_F(QueueTest, EachLimitHasARefusalThatNamesIt) {
  Restart(/*max_queue=*/1);
  const auto submit = [&](const std::string& outer, const std::string& inner) {
    ++requests_;
    return Call(handlers::SubmitJob,
                Text("request_id: 'r", requests_, "' ", outer,
                     " request { model: 'm' data: '/d' out_dir: '/", requests_, "' ", inner, " }"))
        .status();
  };
  const std::string deep = R"({"a":)" + std::string(100000, '[') + std::string(100000, ']') + "}";
  for (const auto& [inner, part] : std::vector<std::pair<std::string, std::string>>{
           {"config_json: '" + deep + "'", "nested too deeply"},
           {"config_json: '" + std::string(kMaxConfigBytes + 1, ' ') + "'", "the limit is 262144"},
           {"flags: '" + std::string(kMaxFlagBytes, 'x') + "'", "flags has"},
           {"min_workers: 3 max_workers: 2", "min_workers is 3"},
           {"max_workers: 2000000000", "at most 16384"},
           {"from_checkpoint: 'step-1'", "from_checkpoint must be an absolute path"},
           {"device: 'tpu'", "device"}}) {
    EXPECT_TRUE(FailsWith(submit("", inner), part));
  }
  for (const std::string& name : std::vector<std::string>{"a\\nb", "\\033[2J", "\\xc2\\x9b",
                                                          "\\xff", std::string(201, 'n')}) {
    EXPECT_TRUE(FailsWith(submit("name: '" + name + "'", ""), "name")) << name;
  }
  EXPECT_TRUE(FailsWith(submit("spec {}", ""), "either"));
  EXPECT_TRUE(submit("name: '../<b>é\"'", "").ok());
  EXPECT_TRUE(FailsWith(submit("", ""), "the queue is full", StatusCode::kResourceExhausted));
  ASSERT_TRUE(Call(handlers::CancelJob, Id("1")).ok());
  EXPECT_EQ(submit("", "config_json: '{fp16: {enabled: True,},}'"), absl::OkStatus());
}

TEST_F(QueueTest, AStoredJobThatCannotRunFailsAlone) {
  Submit(1, 1);
  v1::Job broken = Job(Submit(1, 1));
  coordinator_.reset();
  broken.mutable_spec()->set_config_json(R"({"train_batch_size": "two"})");
  ASSERT_TRUE(
      JobStore::Open(dir_ / "db", JobStore::Mode::kReadWrite).value()->Write({broken}).ok());
  Restart();
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_QUEUED);
  EXPECT_EQ(Status("2").state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(Status("2").reason(), HasSubstr("train_batch_size"));
}

TEST_F(QueueTest, AStoreOfFormat1IsServedAndTakesNewJobs) {
  coordinator_.reset();
  std::filesystem::remove_all(dir_ / "db");
  std::filesystem::copy(SourcePath("tests/fixtures/job_store_v1"), dir_ / "db");
  Restart();
  EXPECT_EQ(Status("1").progress().loss(), 1.0 / 9);
  EXPECT_EQ(Status("1").progress().skipped_steps(), 1);
  EXPECT_EQ(Submit(1, 1), "2");
}

}  // namespace
}  // namespace zerod
