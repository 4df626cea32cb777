// The client against a scripted coordinator, which breaks calls where a real one seldom does.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "client/client.h"
#include "client/terminal/news_order.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"
#include "zerod/v1/control.grpc.pb.h"

namespace zerod {
namespace {

using Context = grpc::ServerContext*;
using testing::ElementsAre;

grpc::Status Down() { return {grpc::StatusCode::UNAVAILABLE, "down"}; }

// A test has one call at a time.
class Scripted final : public v1::ControlService::Service {
 public:
  std::vector<std::string> calls;
  absl::Notification listing_workers;

 private:
  grpc::Status SubmitJob(Context, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse*) override {
    calls.push_back(request->request_id());
    return calls.size() < 3 ? Down() : grpc::Status::OK;
  }

  grpc::Status GetJob(Context, const v1::GetJobRequest*, v1::GetJobResponse*) override {
    return grpc::Status::OK;
  }

  grpc::Status ListJobs(Context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    int next = request->page_token().empty() ? 250 : std::stoi(request->page_token());
    while (next > 0 && response->jobs_size() < request->page_size()) {
      response->add_jobs()->set_sequence(next--);
    }
    if (next > 0) response->set_next_page_token(absl::StrCat(next));
    return grpc::Status::OK;
  }

  grpc::Status ListWorkers(Context context, const v1::ListWorkersRequest*,
                           v1::ListWorkersResponse*) override {
    if (!listing_workers.HasBeenNotified()) listing_workers.Notify();
    while (!context->IsCancelled()) std::this_thread::yield();
    return Down();
  }

  grpc::Status DeleteCheckpoint(Context, const v1::DeleteCheckpointRequest* request,
                                v1::DeleteCheckpointResponse*) override {
    calls.push_back(request->tag());
    return Down();
  }

  grpc::Status WatchJob(Context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* stream) override {
    calls.push_back(absl::StrCat(request->after_step(), " ", request->after_event()));
    v1::WatchJobResponse news;
    if (calls.size() == 1) news.add_steps()->mutable_decision()->mutable_next()->set_step(7);
    if (calls.size() == 2) {
      v1::JobEvent& event = *news.add_events();
      event.set_number(1);
      event.set_kind(v1::JOB_EVENT_KIND_WENT_BACK);
      event.set_step(4);
    }
    if (calls.size() == 3) news.mutable_status()->set_state(v1::JOB_STATE_SUCCEEDED);
    stream->Write(news);
    return news.has_status() ? grpc::Status::OK : Down();
  }

  grpc::Status ListFiles(Context, const v1::ListFilesRequest*,
                         v1::ListFilesResponse* response) override {
    response->add_files()->set_path("model/../../outside");
    return grpc::Status::OK;
  }

  // Two bytes a call. First the coordinator is lost, and then the worker.
  grpc::Status ReadFile(Context, const v1::ReadFileRequest* request,
                        grpc::ServerWriter<v1::ReadFileResponse>* stream) override {
    v1::ReadFileResponse chunk;
    chunk.set_offset(request->offset());
    chunk.set_data(std::string_view("abcdef").substr(request->offset(), 2));
    stream->Write(chunk);
    if (request->offset() == 2) return {grpc::StatusCode::ABORTED, "lost"};
    return request->offset() == 0 ? Down() : grpc::Status::OK;
  }

  grpc::Status GetParameter(Context, const v1::GetParameterRequest* request,
                            grpc::ServerWriter<v1::GetParameterResponse>* stream) override {
    calls.push_back(request->name());
    v1::GetParameterResponse half;
    half.mutable_tensor()->set_dtype("F32");
    half.mutable_tensor()->add_shape(2);
    half.set_data("1234");
    stream->Write(half);
    return request->name() == "broken" ? Down() : grpc::Status::OK;
  }
};

class LibraryTest : public testing::Test {
 protected:
  LibraryTest() {
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
    server_ = builder.RegisterService(&script_).BuildAndStart();
    address_ = absl::StrCat("127.0.0.1:", port);
    client_ = Client::Connect({address_, "token"}, {.patience = kProcessDeadline}).value();
  }

  Scripted script_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
  std::unique_ptr<Client> client_;
};

TEST_F(LibraryTest, ASubmissionIsRepeatedUnderOneId) {
  ASSERT_TRUE(client_->Submit({}).ok());
  ASSERT_FALSE(script_.calls[0].empty());
  EXPECT_EQ(script_.calls, std::vector<std::string>(3, script_.calls[0]));
}

TEST_F(LibraryTest, WhatIsNotSafeToRepeatIsTriedOnce) {
  const auto ignore = [](const v1::TensorInfo&, std::string_view) { return absl::OkStatus(); };
  EXPECT_TRUE(absl::IsUnavailable(client_->DeleteCheckpoint("1", "step-2")));
  EXPECT_TRUE(absl::IsUnavailable(client_->GetParameter("1", "broken", ignore)));
  EXPECT_TRUE(absl::IsDataLoss(client_->GetParameter("1", "short", ignore)));
  EXPECT_THAT(script_.calls, ElementsAre("step-2", "broken", "short"));
}

TEST_F(LibraryTest, AListGoesOverItsPages) {
  const std::vector<v1::Job> all = client_->ListJobs(false, 1000).value();
  ASSERT_EQ(all.size(), 250);
  EXPECT_EQ(all.back().sequence(), 1);
  EXPECT_EQ(client_->ListJobs(false, 101).value().back().sequence(), 150);
}

TEST_F(LibraryTest, AWatchResumesAfterTheLastStepThatStillCounts) {
  const auto ignore = [](const v1::WatchJobResponse&) { return absl::OkStatus(); };
  EXPECT_EQ(client_->Watch({"1"}, ignore).value().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(script_.calls, ElementsAre("0 0", "7 0", "4 1"));
}

TEST_F(LibraryTest, AFileGoesOnWhereItBrokeUnlessItsReaderFailed) {
  std::string bytes;
  absl::Status answer;
  const auto take = [&](std::string_view more) {
    bytes += more;
    return answer;
  };
  EXPECT_TRUE(client_->ReadFile("1", "f", take).ok());
  answer = absl::UnavailableError("the disk");
  EXPECT_EQ(client_->ReadFile("1", "f", take), answer);
  EXPECT_EQ(bytes, "abcdefab");
}

TEST_F(LibraryTest, ASilentCoordinatorEndsACallAtItsDeadlineOrWhenInterrupted) {
  std::thread interrupter([this] {
    script_.listing_workers.WaitForNotification();
    client_->Interrupt();
  });
  EXPECT_TRUE(absl::IsCancelled(client_->ListWorkers().status()));
  interrupter.join();
  EXPECT_TRUE(absl::IsCancelled(client_->Get("1").status()));

  const ClientOptions hasty{.deadline = absl::Milliseconds(50), .patience = absl::ZeroDuration()};
  EXPECT_THAT(Client::Connect({address_, "token"}, hasty).value()->ListWorkers().status().message(),
              testing::HasSubstr("cannot reach the coordinator at " + address_));
}

TEST_F(LibraryTest, FetchWritesNothingOutsideItsFolder) {
  const TempDir dir;
  const ProcessResult fetch =
      RunProcess({BuiltProgram("zerod"), "fetch", "1", "--out", dir / "out"},
                 EndpointVariables({address_, "t"}));
  EXPECT_EQ(fetch.exit_code, 1);
  EXPECT_THAT(fetch.err, testing::HasSubstr("model/../../outside"));
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
}

TEST(NewsTest, AWatcherThatIsBehindShowsEachEventAfterItsStep) {
  v1::WatchJobResponse news;
  for (const int step : {1, 2, 3}) {
    v1::StepRecord& record = *news.add_steps();
    record.mutable_decision()->mutable_next()->set_step(step);
    record.set_time(step);
  }
  // The first is about a step 3 from which the job then rolled back.
  for (const auto& [step, time] : {std::pair{3, 1.5}, {2, 3.5}}) {
    v1::JobEvent& event = *news.add_events();
    event.set_step(step);
    event.set_time(time);
  }
  std::vector<std::string> shown;
  InOrderOfTime(
      news,
      [&](const v1::JobEvent& event) { shown.push_back(absl::StrCat("event ", event.step())); },
      [&](const v1::StepRecord& record) {
        shown.push_back(absl::StrCat(record.decision().next().step()));
      });
  EXPECT_THAT(shown, ElementsAre("1", "event 3", "2", "event 2", "3"));
}

}  // namespace
}  // namespace zerod
