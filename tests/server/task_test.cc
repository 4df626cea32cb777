// What workers do for the coordinator: preparing jobs, work on files, and relayed bytes.

#include <gmock/gmock.h>

#include <string>

#include "tests/server/cluster_fixture.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

class TaskTest : public ClusterFixture {
 protected:
  void SubmitRequest(const std::string& more = "model: '/model' max_workers: 2") {
    ++requests_;
    ASSERT_TRUE(
        Call(handlers::SubmitJob, Text("request_id: 'r", requests_, "' request { data: '/data' ",
                                       "out_dir: '/out/", requests_, "' ", more, " }"))
            .ok());
  }

  v1::Task TaskOf(const std::string& worker) {
    const auto& tasks = Instructions(worker).tasks();
    EXPECT_EQ(tasks.size(), 1) << worker;
    return tasks.empty() ? v1::Task() : tasks[0];
  }

  void Finish(uint64_t id, const std::string& result = "") {
    ASSERT_TRUE(Call(handlers::FinishTask, Text("task_id: ", id, " ", result)).ok());
  }

  void FinishPreparing(uint64_t id, const std::string& out, const std::string& more = "") {
    v1::FinishTaskRequest request = Text("task_id: ", id, " prepared { ", more, " }");
    (*request.mutable_prepared()->mutable_spec() = SampleSpec(100)).set_out_dir(out);
    ASSERT_TRUE(Call(handlers::FinishTask, request).ok());
  }

  Answer<v1::RelayChunkResponse> Send(uint64_t id, int number, const std::string& more) {
    return Call(handlers::RelayChunk, Text("task_id: ", id, " number: ", number, " ", more));
  }

  Stream<v1::ReadLogResponse> OpenLog(const std::string& request) {
    return coordinator_->Open(handlers::ReadLog, Text(request));
  }
  Stream<v1::ReadFileResponse> OpenFile(const std::string& request) {
    return coordinator_->Open(handlers::ReadFile, Text(request));
  }
};

TEST_F(TaskTest, AWorkerPreparesARequestOverARestartAndThenTheJobRuns) {
  SubmitRequest();
  EXPECT_EQ(Status("1").reason(), "waiting for a worker to prepare it: the pool has 0");
  ASSERT_TRUE(Call(handlers::SetLearningRate, Text("job_id: '1' lr: 0.25")).ok());
  Join("a", "device: 'cpu'");
  const v1::Task task = TaskOf("a");
  EXPECT_EQ(task.prepare().request().min_workers(), 2);
  EXPECT_EQ(task.prepare().workers_on_host(), 2);
  EXPECT_TRUE(Send(task.id(), 0, "data: 'tokenising'").status().ok());
  EXPECT_EQ(Status("1").reason(), "a is preparing it: tokenising");

  Restart();
  Join("b", "device: 'cuda'");
  EXPECT_TRUE(Instructions("b").tasks().empty());
  Join("a", "device: 'cpu'");
  EXPECT_EQ(TaskOf("a").id(), task.id());
  for (int repeat = 0; repeat < 2; ++repeat) {
    FinishPreparing(task.id(), "/out/1",
                    "warnings: 'w' inheritance { lr_journal: '3=0.125' checkpoints { kept { "
                    "path: '/c' step_state { step: 5 applied: 5 loss_scale { scale: 1 } } } } }");
  }
  EXPECT_TRUE(Instructions("a").tasks().empty());
  EXPECT_THAT(Status("1").reason(), HasSubstr("b has no cpu"));
  Restart();
  Join("a", "device: 'cpu'");
  Join("c", "device: 'cpu'");
  EXPECT_TRUE(Call(handlers::JoinGeneration, Text(Rank("1", 0))).value().writes_report());
  EXPECT_EQ(Step("1").decision().next().step(), 6);
  EXPECT_EQ(Status("1").lr_journal(), "3=0.125,6=0.25");
}

TEST_F(TaskTest, ARegisteredModelWaitsForAWorkerThatHasIt) {
  Join("a");
  SubmitRequest("model: 'registered:mine'");
  EXPECT_THAT(Status("1").reason(), HasSubstr("a has no registered model 'mine'"));
  Join("b", "registered_models: 'mine' only_registered: true");
  EXPECT_TRUE(TaskOf("b").has_prepare());
}

TEST_F(TaskTest, PreparingMovesOnFromAWorkerThatIsLostDrainedOrDeclines) {
  for (const char* name : {"a", "b", "c", "d"}) Join(name);
  SubmitRequest();
  Lose("a");
  TaskOf("b");
  ASSERT_TRUE(Call(handlers::DrainWorker, Text("name: 'b'")).ok());
  Finish(TaskOf("c").id(), "code: 5 message: 'not on c' declined: true");
  Finish(TaskOf("d").id(), "code: 5 message: 'not on d' declined: true");
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(Status("1").reason(), "not on d");
  EXPECT_EQ(StatusCode{Status("1").error_code()}, StatusCode::kInvalidArgument);
}

TEST_F(TaskTest, ARequestThatKillsItsPreparersFailsAtLast) {
  Join("a");
  SubmitRequest();
  Restart();
  Join("b");
  TickUntil([&] { return !Instructions("b").tasks().empty(); });
  Lose("b");
  Join("c");
  Lose("c");
  EXPECT_THAT(Status("1").reason(), HasSubstr("c is gone: its connection closed. Preparing"));
}

TEST_F(TaskTest, APreparedJobIsCheckedLikeAnyOther) {
  Join("a");
  for (int i = 0; i < 4; ++i) SubmitRequest();
  EXPECT_THAT(Status("2").reason(), HasSubstr("1 busy preparing"));
  FinishPreparing(TaskOf("a").id(), "/out/4");
  EXPECT_THAT(Status("1").reason(), HasSubstr("job 4 has not ended"));
  FinishPreparing(TaskOf("a").id(), "relative");
  EXPECT_THAT(Status("2").reason(), HasSubstr("out_dir must be an absolute path"));
  FinishPreparing(TaskOf("a").id(), "/out/3", "finished { weights_hash: 'h' }");
  EXPECT_EQ(Status("3").state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(TaskOf("a").prepare().job_id(), "4");
  ASSERT_TRUE(Call(handlers::CancelJob, Id("4")).ok());
  EXPECT_TRUE(Instructions("a").tasks().empty());
}

TEST_F(TaskTest, AResizeThatWouldNotFitIsWithdrawnOnceThatIsKnownAndThenRefused) {
  const auto resize = [&](const char* sizes) {
    return Call(handlers::ResizeJob, Text("job_id: '1' ", sizes)).status();
  };
  Join("a");
  SubmitRequest();
  ASSERT_TRUE(resize("workers: 1").ok());
  v1::FinishTaskRequest prepared = Text("task_id: ", TaskOf("a").id());
  v1::JobSpec& spec = *prepared.mutable_prepared()->mutable_spec() = SampleSpec(100);
  (*spec.mutable_description())["fitting_workers"] = "2-3,8-";
  ASSERT_TRUE(Call(handlers::FinishTask, prepared).ok());
  EXPECT_THAT(Status("1").reason(), HasSubstr("it needs 2"));

  for (const char* sizes : {"workers: 1", "workers: 8", "workers: 3 min_workers: 1"}) {
    EXPECT_TRUE(FailsWith(resize(sizes), "it fits on 2 to 3, 8 or more")) << sizes;
  }
  EXPECT_EQ(Status("1").wanted_workers(), 2);
  for (const char* sizes : {"workers: 3", "workers: 900 min_workers: 8"}) {
    EXPECT_EQ(resize(sizes), absl::OkStatus());
  }
}

TEST_F(TaskTest, ARankLearnsWhichCheckpointsOthersHaveYetToRead) {
  Join("a");
  Submit(1, 1);
  StepAndSave("1");
  const auto needed = [&] {
    const auto listed = Call(handlers::ListNeededCheckpoints, Text(Rank("1", 0))).value();
    std::string paths;
    for (const std::string& path : listed.paths()) paths += path + '\0';
    // As a rank of release 0.1 asks.
    const Text by_key(Rank("1", 0), "key: 'coordinator/needed-checkpoints'");
    EXPECT_EQ(Call(handlers::StoreGet, by_key).value().value(), paths);
    return paths;
  };
  EXPECT_EQ(needed(), "");
  Call(handlers::ExportCheckpoint, Id("1"));
  EXPECT_EQ(needed(), std::string("/out/1/checkpoints/step-1") + '\0');
  Finish(TaskOf("a").id());
  SubmitRequest("model: 'm' from_checkpoint: '/link/step-1'");
  EXPECT_EQ(needed(), std::string("/link/step-1") + '\0');
  FinishPreparing(TaskOf("a").id(), "/out/2");
  EXPECT_EQ(needed(), "");
}

TEST_F(TaskTest, AFileGoesAtItsReadersPaceAndEachChunkOnce) {
  Join("a");
  Submit(2, 2);
  const auto relay = OpenFile("job_id: '1' path: 'model/w' offset: 7");
  const v1::Task task = TaskOf("a");
  EXPECT_EQ(task.read().dir(), "/out/1");
  EXPECT_EQ(task.read().offset(), 7);
  const auto first = Send(task.id(), 0, "data: 'one' offset: 7");
  const auto repeat = Send(task.id(), 0, "data: 'one' offset: 7");
  EXPECT_TRUE(first.came());
  EXPECT_FALSE(repeat.came());
  EXPECT_TRUE(absl::IsFailedPrecondition(Send(task.id(), 1, "").status()));
  EXPECT_EQ(Read(relay).value().offset(), 7);
  EXPECT_TRUE(repeat.status().ok());

  const auto second = Read(relay);
  EXPECT_TRUE(Send(task.id(), 0, "data: 'one'").status().ok());
  EXPECT_FALSE(second.came());
  EXPECT_TRUE(Send(task.id(), 1, "data: 'two'").status().ok());
  EXPECT_EQ(second.value().data(), "two");
  Finish(task.id());
  EXPECT_EQ(Read(relay).status(), EndOfStream());
}

TEST_F(TaskTest, ARelayEndsWhenEitherSideIsGoneOrItsReaderTakesNothing) {
  Join("a");
  const auto left = OpenLog("worker: 'a'");
  auto sent = Send(TaskOf("a").id(), 0, "");
  left.close();
  EXPECT_TRUE(absl::IsNotFound(sent.status()));

  const auto stuck = OpenLog("worker: 'a'");
  sent = Send(TaskOf("a").id(), 0, "");
  TickUntil([&] { return sent.came(); });
  EXPECT_TRUE(absl::IsDeadlineExceeded(Read(stuck).status()));

  const auto waiting = Read(OpenLog("worker: 'a'"));
  Lose("a");
  EXPECT_TRUE(FailsWith(waiting.status(), "a is gone", StatusCode::kAborted));
}

TEST_F(TaskTest, OnlyAJobsResultsCanBeReadAndOnlyByAWorkerThatHasThem) {
  Submit(9, 9);
  for (const char* path : {"../2/x", "a/../../x", "/x", "state/db", ".//state", "a\\0", ""}) {
    EXPECT_TRUE(
        FailsWith(Read(OpenFile(absl::StrCat("job_id: '1' path: '", path, "'"))).status(), "path"))
        << path;
  }
  Join("a", "roots: '/elsewhere'");
  EXPECT_TRUE(FailsWith(Call(handlers::ListFiles, Id("1")).status(),
                        "a has no --root that holds /out/1", StatusCode::kFailedPrecondition));
  Join("b");
  Join("c");
  const auto files = Call(handlers::ListFiles, Id("1"));
  const uint64_t declined = TaskOf("b").id();
  for (int repeat = 0; repeat < 2; ++repeat) Finish(declined, "code: 5 declined: true");
  Finish(TaskOf("c").id(), "files { path: 'state/x' } files { path: 'summary.json' }");
  ASSERT_EQ(files.value().files_size(), 1);
  EXPECT_EQ(files.value().files(0).path(), "summary.json");

  for (size_t i = 0; i < kMaxTasks; ++i) ASSERT_FALSE(Call(handlers::ListFiles, Id("1")).came());
  EXPECT_TRUE(absl::IsResourceExhausted(Call(handlers::ListFiles, Id("1")).status()));
}

TEST_F(TaskTest, ACheckpointIsForgottenOnlyOnceDeletedAndNeverWhileAJobNeedsIt) {
  Join("a");
  Submit(1, 1);
  StepAndSave("1");
  StepAndSave("1");
  const auto remove = [&](const char* tag) {
    return Call(handlers::DeleteCheckpoint, Text("job_id: '1' tag: '", tag, "'"));
  };
  EXPECT_TRUE(FailsWith(remove("step-2").status(), "job 1", StatusCode::kFailedPrecondition));
  EXPECT_TRUE(FailsWith(remove("../x").status(), "it has step-1, step-2", StatusCode::kNotFound));
  const auto failed = remove("step-1");
  Finish(TaskOf("a").id(), "code: 7 message: 'read-only'");
  EXPECT_TRUE(absl::IsPermissionDenied(failed.status()));
  const auto removed = remove("step-1");
  EXPECT_EQ(TaskOf("a").delete_checkpoint().checkpoint(), "/out/1/checkpoints/step-1");
  Finish(TaskOf("a").id());
  EXPECT_TRUE(removed.status().ok());
  EXPECT_EQ(Call(handlers::ListCheckpoints, Id("1")).value().checkpoints_size(), 1);

  const auto exported = Call(handlers::ExportCheckpoint, Id("1"));
  Finish(TaskOf("a").id());
  EXPECT_EQ(exported.value().out_dir(), "/out/1/exports/step-2");
  ASSERT_TRUE(Call(handlers::CancelJob, Id("1")).ok());
  SubmitRequest("model: 'm' from_checkpoint: '/out/1/checkpoints/step-2'");
  EXPECT_TRUE(FailsWith(remove("step-2").status(), "job 2", StatusCode::kFailedPrecondition));
}

TEST_F(TaskTest, ATensorIsRequestedWithOneStepAndEndsWithItsGeneration) {
  const auto open = [&] {
    return coordinator_->Open(handlers::GetParameter, Text("job_id: '1' name: 'w'"));
  };
  Submit(2, 2);
  EXPECT_TRUE(FailsWith(Read(open()).status(), "is not running", StatusCode::kFailedPrecondition));
  Join("a");
  Join("b");
  open().close();
  const auto relay = open();
  const v1::StepOrders instructions = Step("1").orders();
  ASSERT_EQ(instructions.parameters_size(), 1);
  EXPECT_EQ(instructions.parameters(0).name(), "w");
  EXPECT_EQ(Step("1").orders().parameters_size(), 0);
  Send(instructions.parameters(0).task_id(), 0, "tensor { step: 1 } data: 'half'");
  EXPECT_EQ(Read(relay).value().tensor().step(), 1);
  Lose("b");
  EXPECT_TRUE(absl::IsAborted(Read(relay).status()));
}

TEST_F(TaskTest, AHostWhoseWorkersAreFoundDeadOneByOneIsOneAttemptAtPreparing) {
  for (const char* name : {"a", "b", "c", "d", "e"}) Join(name);
  SubmitRequest();
  for (const char* name : {"a", "b", "c", "d"}) Lose(name);
  EXPECT_TRUE(TaskOf("e").has_prepare());
  EXPECT_EQ(Status("1").prepare_tries(), 1);
}

TEST_F(TaskTest, AWorkerThatDeclinedToPrepareAJobMayStillTrainIt) {
  Join("a");
  Join("b");
  SubmitRequest();
  Finish(TaskOf("a").id(), "code: 5 declined: true");
  FinishPreparing(TaskOf("b").id(), "/out/1");
  EXPECT_EQ(Status("1").members_size(), 2);
}

TEST_F(TaskTest, APauseWhoseSaveFailsIsWithdrawnAndLosesNoStep) {
  Join("a");
  SubmitRequest("model: '/model'");
  FinishPreparing(TaskOf("a").id(), "/out/1");
  Step("1");
  ASSERT_TRUE(Call(handlers::PauseJob, Id("1")).ok());
  v1::ReportStepRequest report = Text(Rank("1", 0));
  *report.mutable_report() = ToProto(StepReport{.step = 2, .losses = {{0, 1}, {1, 1}}});
  ASSERT_TRUE(Call(handlers::ReportStep, report).value().orders().stop());
  ASSERT_TRUE(Call(handlers::ReportSaveFailure, Text(Rank("1", 0), "step: 2")).ok());
  EXPECT_TRUE(Call(handlers::LeaveGeneration, Text(Rank("1", 0), "step: 2")).status().ok());
  EXPECT_FALSE(Status("1").pause_wanted());
  EXPECT_FALSE(Step("1").orders().stop());
  EXPECT_EQ(Status("1").step_state().step(), 3);
}

TEST_F(TaskTest, ReadersOfLogsLeaveRoomForOtherTasks) {
  Join("a");
  Submit(2, 2);
  const auto first = OpenLog("worker: 'a'");
  for (size_t i = 1; i < kMaxLogReads; ++i) ASSERT_FALSE(Read(OpenLog(Id("1").text)).came());
  EXPECT_TRUE(absl::IsResourceExhausted(Read(OpenLog("worker: 'a'")).status()));
  ASSERT_FALSE(Read(OpenFile("job_id: '1' path: 'model/w'")).came());
  first.close();
  ASSERT_FALSE(Read(OpenLog("worker: 'a'")).came());
}

TEST_F(TaskTest, NeitherAnExportNorATraceReplacesWhatAnotherJobUses) {
  Join("a");
  Submit(1, 1);
  StepAndSave("1");
  SubmitRequest("model: '/models/next'");
  for (const char* out : {"/model", "/models/next/", "/models"}) {
    EXPECT_TRUE(FailsWith(
        Call(handlers::ExportCheckpoint, Text("job_id: '1' out_dir: '", out, "'")).status(),
        "has not ended and reads", StatusCode::kFailedPrecondition))
        << out;
  }
  v1::FinishTaskRequest prepared = Text("task_id: ", TaskOf("a").id());
  v1::JobSpec& spec = *prepared.mutable_prepared()->mutable_spec() = SampleSpec(100);
  spec.set_out_dir("/out/2");
  spec.set_trace_file("/out/1/metrics.jsonl");
  ASSERT_TRUE(Call(handlers::FinishTask, prepared).ok());
  EXPECT_THAT(Status("2").reason(), HasSubstr("job 1 has not ended and writes to /out/1"));

  for (const bool first : {true, false}) {
    v1::SubmitJobRequest request = WithSpec(1, 1);
    request.mutable_spec()->set_trace_file("/trace.json");
    EXPECT_EQ(Call(handlers::SubmitJob, request).ok(), first);
  }
}

}  // namespace
}  // namespace zerod
