// A real zerod-server, with the test in the place of its workers and ranks.

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <csignal>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/clock.h"
#include "client/client.h"
#include "rpc/conventions.h"
#include "rpc/rpc.h"
#include "tests/server/sample_job.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

using absl::StatusCode;
using Stub = v1::WorkerService::Stub;

// A worker's registration, which lasts until this is destroyed.
struct FakeWorker {
  ~FakeWorker() { context->TryCancel(); }

  absl::StatusOr<v1::RegisterWorkerResponse> Next() const {
    v1::RegisterWorkerResponse response;
    if (stream->Read(&response)) return response;
    return FromGrpc(stream->Finish());
  }

  std::unique_ptr<grpc::ClientContext> context;
  std::unique_ptr<grpc::ClientReader<v1::RegisterWorkerResponse>> stream;
};

class CoordinatorTest : public testing::Test {
 protected:
  CoordinatorTest() { Restart(); }

  std::vector<std::string> ServerCommand() const {
    return {BuiltProgram("zerod-server"), "--state", dir_ / "db", "--lease", "1000"};
  }

  // Kills the server, if there is one, before its workers can leave.
  void Restart(const std::vector<std::string>& wrapper = {}) {
    server_.reset();
    workers_.clear();
    std::vector<std::string> argv = ServerCommand();
    argv.insert(argv.begin(), wrapper.begin(), wrapper.end());
    server_.emplace(argv, Environment{{kTokenVariable, "secret"}});
    address_ = server_->WaitForLine("127.0.0.1:");
    connection_ = Connection::Open({address_, "secret"}).value();
    stub_ = v1::WorkerService::NewStub(connection_.channel());
    client_ = Client::Connect({address_, "secret"}).value();
  }

  absl::StatusOr<v1::RegisterWorkerResponse> Register(const std::string& name,
                                                      int incarnation = 1) {
    v1::RegisterWorkerRequest request;
    request.mutable_worker()->set_name(name);
    request.mutable_worker()->set_incarnation(incarnation);
    FakeWorker& worker = *workers_.emplace_back(std::make_unique<FakeWorker>());
    worker.context = connection_.NewContext(kProcessDeadline);
    worker.stream = stub_->RegisterWorker(worker.context.get(), request);
    return worker.Next();
  }

  static v1::SubmitJobRequest Request(int64_t steps, const std::string& id = "request") {
    v1::SubmitJobRequest request;
    request.set_request_id(id);
    *request.mutable_spec() = SampleSpec(steps);
    if (id != "request") request.mutable_spec()->set_out_dir("/" + id);
    return request;
  }

  void StartJob(int64_t steps) {
    ASSERT_TRUE(Register("a").ok() && Register("b").ok());
    ASSERT_EQ(client_->Submit(Request(steps)).value().status().state(), v1::JOB_STATE_RUNNING);
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const v1::RankId& id, Request request = {},
                                absl::Duration timeout = kProcessDeadline) {
    *request.mutable_rank() = id;
    Response response;
    absl::Status status =
        FromGrpc((*stub_.*method)(connection_.NewContext(timeout).get(), request, &response));
    if (!status.ok()) return status;
    return response;
  }

  absl::StatusOr<v1::ReportStepResponse> Report(const v1::RankId& id, const StepReport& report,
                                                absl::Duration timeout = kProcessDeadline) {
    v1::ReportStepRequest request;
    *request.mutable_report() = ToProto(report);
    return Call(&Stub::ReportStep, id, request, timeout);
  }

  // Returns the decision's bytes, which both ranks must get.
  std::string Step(int64_t step, bool overflow = false) {
    auto first = std::async([&] { return Report(SampleRank(0), SampleReport(0, step)); });
    std::string decision =
        Report(SampleRank(1), SampleReport(1, step, 2, overflow)).value().SerializeAsString();
    EXPECT_EQ(first.get().value().SerializeAsString(), decision);
    return decision;
  }

  v1::JobStatus Status() { return client_->Get("1").value().status(); }

  const TempDir dir_;
  std::optional<Process> server_;
  std::string address_;
  Connection connection_;
  std::unique_ptr<Stub> stub_;
  std::unique_ptr<Client> client_;
  std::vector<std::unique_ptr<FakeWorker>> workers_;
};

TEST_F(CoordinatorTest, SubmittingTwiceMakesOneJobEvenOverARestart) {
  EXPECT_EQ(client_->Submit(Request(3)).value().id(), "1");
  Restart();
  EXPECT_EQ(client_->Submit(Request(3)).value().id(), "1");
  EXPECT_TRUE(absl::IsAlreadyExists(client_->Submit(Request(4)).status()));
  EXPECT_TRUE(absl::IsNotFound(client_->Get("2").status()));
  EXPECT_EQ(client_->Submit(Request(3, "another")).value().id(), "2");
}

TEST_F(CoordinatorTest, AWrongJobIsRefusedByName) {
  EXPECT_TRUE(FailsWith(client_->Submit(Request(3, "\n")).status(), "request_id"));
  EXPECT_TRUE(FailsWith(client_->Submit(Request(0)).status(), "steps"));
  v1::SubmitJobRequest request = Request(3);
  request.mutable_spec()->set_config_json(R"({"train_batch_size": "two"})");
  EXPECT_TRUE(FailsWith(client_->Submit(request).status(), "train_batch_size"));
  request.mutable_spec()->set_out_dir("relative");
  EXPECT_TRUE(FailsWith(client_->Submit(request).status(), "out_dir"));
  EXPECT_TRUE(absl::IsNotFound(client_->Get("1").status()));
}

TEST_F(CoordinatorTest, AJobSaysWhatItWaitsForAndGetsAnEndedJobsWorkers) {
  ASSERT_FALSE(Register("worker-10").value().has_assignment());
  EXPECT_EQ(client_->Submit(Request(3)).value().status().reason(),
            "waiting for workers: it needs 2, and the pool has 1 free");
  EXPECT_TRUE(absl::IsAlreadyExists(Register("worker-10", 2).status()));
  EXPECT_EQ(Register("worker-9").value().assignment().rank().rank(), 0);
  EXPECT_EQ(workers_[0]->Next().value().assignment().rank().rank(), 1);
  EXPECT_EQ(client_->Submit(Request(3, "next")).value().status().state(), v1::JOB_STATE_QUEUED);
  v1::FailRankRequest for_good;
  for_good.set_code(static_cast<int>(StatusCode::kInvalidArgument));
  ASSERT_TRUE(Call(&Stub::FailRank, SampleRank(0), for_good).ok());
  EXPECT_EQ(workers_[0]->Next().value().assignment().rank().job_id(), "2");
}

TEST_F(CoordinatorTest, FourWorkersComeInAnyOrderAndAJobNeverRunsOnFewer) {
  v1::SubmitJobRequest request = Request(5);
  request.mutable_spec()->set_workers(4);
  request.mutable_spec()->set_min_workers(4);
  ASSERT_TRUE(Register("c").ok());
  ASSERT_TRUE(client_->Submit(request).ok());
  Restart();
  // One has not started, and another claims a name that is taken.
  ASSERT_TRUE(Register("b").ok() && Register("c").ok() && Register("a").ok());
  EXPECT_TRUE(FailsWith(Register("a", /*incarnation=*/2).status(), "named 'a' is connected already",
                        StatusCode::kAlreadyExists));
  EXPECT_EQ(Status().state(), v1::JOB_STATE_QUEUED);
  EXPECT_EQ(Status().reason(), "waiting for workers: it needs 4, and the pool has 3 free");

  EXPECT_EQ(Register("d").value().assignment().rank().rank(), 3);
  EXPECT_TRUE(workers_[0]->Next().value().has_assignment());
  workers_.pop_back();
  EXPECT_FALSE(workers_[0]->Next().value().has_assignment());
  EXPECT_EQ(Status().state(), v1::JOB_STATE_RECOVERING);
  EXPECT_EQ(Status().fault().cause(), "d is gone: its connection closed");
  EXPECT_EQ(Status().reason(), "waiting for workers: it needs 4, and the pool has 3 free");
  EXPECT_EQ(Register("e").value().assignment().rank().generation(), 2);
  EXPECT_EQ(Status().members_size(), 4);
}

TEST_F(CoordinatorTest, ARepeatedReportGetsTheStoredDecision) {
  StartJob(5);
  // A caller that gives up waiting can call again.
  EXPECT_TRUE(absl::IsDeadlineExceeded(
      Report(SampleRank(0), SampleReport(0, 1), absl::Milliseconds(50)).status()));
  const std::string first = Step(1);
  const std::string second = Step(2, /*overflow=*/true);
  EXPECT_NE(first, second);
  EXPECT_EQ(Report(SampleRank(1), SampleReport(1, 2, 99)).value().SerializeAsString(), second);
  EXPECT_EQ(Report(SampleRank(0), SampleReport(0, 1, 99)).value().SerializeAsString(), first);
  EXPECT_EQ(Status().step_state().step(), 2);
  EXPECT_EQ(Status().step_state().loss_scale().scale(), 128);
}

TEST_F(CoordinatorTest, ReportsFromTheWrongRankOrStepAreRefused) {
  StartJob(5);
  Step(1);
  EXPECT_TRUE(FailsWith(Report(SampleRank(0, 0), SampleReport(0, 1)).status(), "stale",
                        StatusCode::kAborted));
  EXPECT_TRUE(absl::IsAborted(Call(&Stub::FailRank, SampleRank(0, 0)).status()));
  EXPECT_TRUE(absl::IsAborted(Call(&Stub::StoreSet, SampleRank(0, 2)).status()));
  EXPECT_TRUE(absl::IsAborted(Call(&Stub::StoreGet, SampleRank(0, 0)).status()));
  EXPECT_TRUE(FailsWith(Report(SampleRank(2), SampleReport(0, 2)).status(), "no rank 2"));
  v1::ReportStepRequest garbled;
  garbled.mutable_report()->set_squared_norm("garbled");
  EXPECT_TRUE(FailsWith(Call(&Stub::ReportStep, SampleRank(0), garbled).status(), "squared_norm"));
  EXPECT_TRUE(absl::IsFailedPrecondition(Report(SampleRank(0), SampleReport(0, 3)).status()));
  EXPECT_TRUE(absl::IsFailedPrecondition(Report(SampleRank(0), SampleReport(0, 0)).status()));
  Step(2);
  EXPECT_EQ(Status().state(), v1::JOB_STATE_RUNNING);
}

TEST_F(CoordinatorTest, AKilledServerComesBackWithAllItsState) {
  StartJob(5);
  Step(1);
  const std::string second = Step(2, /*overflow=*/true);
  const auto without_pace = [&] {
    v1::Job job = client_->Get("1").value();
    v1::Progress& progress = *job.mutable_status()->mutable_progress();
    progress.clear_seconds_per_step();
    progress.clear_seconds_left();
    std::string text;  // In which a map is sorted, and a NaN equals itself.
    EXPECT_TRUE(google::protobuf::TextFormat::PrintToString(job, &text));
    return text;
  };
  const std::string before = without_pace();
  Restart();
  EXPECT_EQ(without_pace(), before);
  EXPECT_EQ(Register("b").value().assignment().rank().SerializeAsString(),
            SampleRank(1).SerializeAsString());
  EXPECT_EQ(Report(SampleRank(0), SampleReport(0, 2)).value().SerializeAsString(), second);
  Step(3, /*overflow=*/true);
  EXPECT_EQ(Status().step_state().loss_scale().scale(), 64);
  // Another process of the same name does not have the shard.
  EXPECT_EQ(Register("a", /*incarnation=*/2).value().assignment().rank().generation(), 2);
  EXPECT_EQ(Status().fault().cause(), "a was restarted");
}

TEST_F(CoordinatorTest, AWorkerThatLeavesEndsEveryWaitingCall) {
  StartJob(5);
  auto report = std::async([&] { return Report(SampleRank(0), SampleReport(0, 1)).status(); });
  auto get = std::async([&] { return Call(&Stub::StoreGet, SampleRank(0)).status(); });
  workers_.pop_back();
  EXPECT_TRUE(FailsWith(report.get(), "stale", StatusCode::kAborted));
  EXPECT_TRUE(FailsWith(get.get(), "stale", StatusCode::kAborted));
}

TEST_F(CoordinatorTest, AWatchResumesAndGivesEachStepOnce) {
  constexpr int kSteps = 1005;  // More than one message holds.
  StartJob(kSteps);
  for (int step = 1; step <= kSteps; ++step) Step(step);
  auto first = std::async([&] { return Call(&Stub::FinishRank, SampleRank(0)).status(); });
  ASSERT_TRUE(Call(&Stub::FinishRank, SampleRank(1)).ok() && first.get().ok());
  EXPECT_TRUE(Call(&Stub::FinishRank, SampleRank(1)).ok());

  int64_t seen = 2;
  const Client::Watcher watcher = [&](const v1::WatchJobResponse& news) {
    for (const v1::StepRecord& step : news.steps())
      EXPECT_EQ(step.decision().next().step(), ++seen);
    EXPECT_EQ(news.has_status(), seen == kSteps);
    return news.has_status() ? absl::OkStatus() : absl::UnknownError("a break");
  };
  EXPECT_EQ(client_->Watch({"1", seen}, watcher).status(), absl::UnknownError("a break"));
  EXPECT_EQ(client_->Watch({"1", seen}, watcher).value().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(seen, kSteps);
  EXPECT_TRUE(absl::IsOutOfRange(client_->Watch({"1", kSteps + 1}, watcher).status()));
}

TEST_F(CoordinatorTest, AWatcherThatWasAwayLearnsThatTheJobRolledBack) {
  StartJob(5);
  Step(1);
  ASSERT_TRUE(client_->Save("1").ok());
  Step(2, /*overflow=*/true);
  Step(3, /*overflow=*/true);
  v1::CommitCheckpointRequest commit;
  commit.set_path("/out/checkpoints/two");
  commit.set_step(3);
  EXPECT_TRUE(
      absl::IsFailedPrecondition(Call(&Stub::CommitCheckpoint, SampleRank(0), commit).status()));
  commit.set_step(2);
  ASSERT_TRUE(Call(&Stub::CommitCheckpoint, SampleRank(0), commit).ok());
  const Client::Place place{.job_id = "1", .after_step = 3, .after_event = Status().events()};
  ASSERT_TRUE(Call(&Stub::FailRank, SampleRank(0)).ok());
  Restart();

  const v1::JoinGenerationResponse joined = Call(&Stub::JoinGeneration, SampleRank(0, 2)).value();
  EXPECT_EQ(joined.resume_from(), commit.path());
  EXPECT_EQ(joined.step_state().loss_scale().scale(), 128);
  auto first = std::async([&] { return Report(SampleRank(0, 2), SampleReport(0, 3, 7)); });
  ASSERT_TRUE(Report(SampleRank(1, 2), SampleReport(1, 3, 7)).ok() && first.get().ok());
  v1::WatchJobResponse news;
  client_
      ->Watch(place,
              [&](const v1::WatchJobResponse& response) {
                news = response;
                return absl::CancelledError("");
              })
      .IgnoreError();
  ASSERT_EQ(news.events_size(), 2);
  EXPECT_EQ(news.events(0).kind(), v1::JOB_EVENT_KIND_WENT_BACK);
  EXPECT_EQ(news.events(0).step(), 2);
  ASSERT_EQ(news.steps_size(), 1);
  EXPECT_EQ(news.steps(0).decision().loss(), 14);
}

TEST_F(CoordinatorTest, ADecisionThatCannotBeStoredIsNeverAnnounced) {
  // A limit on the size of a file stands in for a full disk.
  Restart({"/bin/sh", "-c", R"(trap '' XFSZ; ulimit -f 100; exec "$0" "$@")"});
  StartJob(100000);
  int64_t announced = 0;
  for (bool ok = true; ok; announced += ok ? 1 : 0) {
    auto first = std::async([&] { return Report(SampleRank(0), SampleReport(0, announced + 1)); });
    ok = Report(SampleRank(1), SampleReport(1, announced + 1)).ok();
    ASSERT_EQ(first.get().ok(), ok);
  }
  const ProcessResult result = server_->Wait();
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_TRUE(absl::StrContains(result.err, "cannot write the job store")) << result.err;
  Restart();
  EXPECT_GT(announced, 0);
  EXPECT_EQ(Status().step_state().step(), announced);
}

TEST_F(CoordinatorTest, AServerNeedsATokenAStoreAndAPortOfItsOwn) {
  EXPECT_EQ(RunProcess(ServerCommand(), {{kTokenVariable, ""}}).exit_code, 2);
  EXPECT_TRUE(absl::StrContains(RunProcess(ServerCommand(), {{kTokenVariable, "t"}}).err, "LOCK"));
  const ProcessResult same_port =
      RunProcess({BuiltProgram("zerod-server"), "--state", dir_ / "other", "--listen", address_},
                 {{kTokenVariable, "t"}});
  EXPECT_TRUE(
      absl::StrContains(same_port.err, "cannot listen on " + address_ + ": Address already in use"))
      << same_port.err;
}

TEST_F(CoordinatorTest, AServerWithTooFewDescriptorsSaysSo) {
  std::vector<std::string> command = ServerCommand();
  command.insert(command.begin(), {"/bin/sh", "-c", R"(ulimit -n 15; exec "$0" "$@")"});
  const ProcessResult result = RunProcess(command, {{kTokenVariable, "t"}});
  EXPECT_TRUE(absl::StrContains(result.err, "ulimit -n is 15")) << result.err;
}

TEST_F(CoordinatorTest, AServerRefusesALeaseThatWouldNeverRunOut) {
  for (const char* lease : {"nan", "inf", "1e9"}) {
    std::vector<std::string> command = ServerCommand();
    command.back() = lease;
    const ProcessResult result = RunProcess(command, {{kTokenVariable, "t"}});
    EXPECT_EQ(result.exit_code, 2) << lease;
    EXPECT_TRUE(absl::StrContains(result.err, "--lease")) << result.err;
  }
}

TEST_F(CoordinatorTest, AServerThatIsToldToFinishStillAnswersTheCallsUnderWay) {
  StartJob(5);
  const auto watcher = [&](const v1::WatchJobResponse& news) {
    if (news.status().state() != v1::JOB_STATE_RUNNING) return absl::UnknownError("it was told");
    if (workers_.empty()) return absl::OkStatus();
    server_->Signal(kFinishSignal);
    while (Call(&Stub::Heartbeat, SampleRank(0)).ok()) absl::SleepFor(absl::Milliseconds(5));
    workers_.clear();
    return absl::OkStatus();
  };
  EXPECT_EQ(client_->Watch({"1"}, watcher).status(), absl::UnknownError("it was told"));
  EXPECT_EQ(server_->Wait().exit_code, 0);
}

}  // namespace
}  // namespace zerod
