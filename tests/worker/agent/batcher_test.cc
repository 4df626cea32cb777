// A batcher and its callers, before a gRPC server that counts what arrives.

#include "worker/agent/batcher.h"

#include <gmock/gmock.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rpc/tokens.h"
#include "worker/link/batcher_link.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

constexpr absl::Duration kLong = absl::Minutes(1);

// It answers a batch with its size as the step's seconds, breaks the stream after one of the job
// "last", and refuses the heartbeats of rank 1.
struct Counter final : v1::WorkerService::Service {
  template <typename Request, typename Response>
  using Stream = grpc::ServerReaderWriter<Response, Request>;

  grpc::Status BatchReports(
      grpc::ServerContext*,
      Stream<v1::BatchReportsRequest, v1::BatchReportsResponse>* stream) override {
    for (v1::BatchReportsRequest request; stream->Read(&request);) {
      v1::BatchReportsResponse response;
      response.mutable_answer()->set_seconds(request.reports_size());
      stream->Write(response);
      if (request.reports(0).rank().job_id() == "last") return grpc::Status::CANCELLED;
    }
    return grpc::Status::OK;
  }
  grpc::Status BatchHeartbeats(
      grpc::ServerContext*,
      Stream<v1::BatchHeartbeatsRequest, v1::BatchHeartbeatsResponse>* stream) override {
    for (v1::BatchHeartbeatsRequest request; stream->Read(&request);) {
      most_beats = std::max<int>(most_beats, request.beats_size());
      v1::BatchHeartbeatsResponse response;
      for (int i = 0; i < request.beats_size(); ++i) {
        if (request.beats(i).rank().rank() == 1) response.add_refused(i);
      }
      stream->Write(response);
    }
    return grpc::Status::OK;
  }

  std::atomic<int> most_beats = 0;
};

class BatcherTest : public testing::Test {
 protected:
  BatcherTest() {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .RegisterService(&counter_)
                  .BuildAndStart();
    worker_ = {absl::StrCat("127.0.0.1:", port), RandomToken().value()};
  }

  std::unique_ptr<Batcher> Start(absl::Duration interval) const {
    auto batcher = std::make_unique<Batcher>(worker_, Connection::Open(worker_).value(), interval);
    Await([&] { return ConnectToBatcher(BatcherName(worker_), kLong).valid(); });
    return batcher;
  }
  BatcherLink Link(const std::string& job, absl::Duration interval = kLong) const {
    return {BatcherName(worker_), DeriveToken(worker_.token, RankScope(job, 0)), RankScope(job, 0),
            interval};
  }
  template <typename Request>
  static Request Of(const std::string& job, int rank = 0) {
    Request request;
    request.mutable_rank()->set_job_id(job);
    request.mutable_rank()->set_rank(rank);
    return request;
  }
  static double BatchSize(BatcherLink& link, const std::string& job) {
    return link.Send(Of<v1::ReportStepRequest>(job)).value_or(v1::ReportStepResponse()).seconds();
  }
  static void Await(const auto& done) {
    for (const absl::Time end = absl::Now() + kLong; !done(); absl::SleepFor(absl::Milliseconds(5)))
      ASSERT_LT(absl::Now(), end);
  }

  Counter counter_;
  std::unique_ptr<grpc::Server> server_;
  Endpoint worker_;
};

TEST_F(BatcherTest, AGenerationsReportsGoInOneCallWhichWaitsForNoOtherJob) {
  const auto batcher = Start(10 * kLong);
  BatcherLink idle = Link("2");
  EXPECT_EQ(BatchSize(idle, "2"), 1);
  // A rank counts from its first report, so each may go alone for a while.
  BatcherLink first = Link("1");
  BatcherLink second = Link("1");
  const auto until_joined = [](BatcherLink& link) {
    double size = 1;
    while (size == 1) size = BatchSize(link, "1");
    return size;
  };
  auto waiting = std::async(std::launch::async, until_joined, std::ref(second));
  EXPECT_EQ(until_joined(first), 2);
  EXPECT_EQ(waiting.get(), 2);

  waiting = std::async(std::launch::async, [&] { return BatchSize(second, "1"); });
  first = BatcherLink();
  EXPECT_EQ(waiting.get(), 1);
}

TEST_F(BatcherTest, AStreamThatBreaksIsReplaced) {
  const auto batcher = Start(kLong);
  BatcherLink link = Link("last");
  for (int i = 0; i < 20; ++i) Await([&] { return BatchSize(link, "last") == 1; });
}

TEST_F(BatcherTest, HeartbeatsGoTogetherWithAnyReportThatStillWaitsAndARefusalReachesItsSender) {
  const auto batcher = Start(absl::Milliseconds(50));
  BatcherLink good = Link("1");
  BatcherLink stale = Link("1");
  Await([&] {
    const bool taken = good.Send(Of<v1::HeartbeatRequest>("1", 0));
    return !stale.Send(Of<v1::HeartbeatRequest>("1", 1)) && taken && counter_.most_beats == 2;
  });
  for (BatcherLink* link : {&good, &stale}) EXPECT_EQ(BatchSize(*link, "1"), 1);
}

TEST_F(BatcherTest, ARankSpeaksOnlyForItsOwnJobAndAStrangerForNone) {
  const auto batcher = Start(kLong);
  BatcherLink rank = Link("1");
  EXPECT_EQ(BatchSize(rank, "2"), 0);
  EXPECT_FALSE(Link("1").Send(Of<v1::HeartbeatRequest>("2")));
  const std::string nonce(kBatcherNonceBytes, 'n');
  const Descriptor stranger = ConnectToBatcher(BatcherName(worker_), kLong);
  ASSERT_TRUE(SendPacket(stranger, nonce));
  const std::string proof = ReceivePacket(stranger);
  ASSERT_TRUE(SendPacket(stranger, proof));
  SendPacket(stranger, "h");
  EXPECT_EQ(ReceivePacket(stranger), "");
  const Descriptor again = ConnectToBatcher(BatcherName(worker_), kLong);
  ASSERT_TRUE(SendPacket(again, absl::StrCat(nonce, ScopeOf(proof))));
  EXPECT_EQ(ReceivePacket(again), "");
}

TEST_F(BatcherTest, WhoeverElseHasTheNameGetsNoTokenAndKeepsNobodyWaiting) {
  const Descriptor listener = ListenAsBatcher(BatcherName(worker_));
  auto taken =
      std::async(std::launch::async, [&] { return Link("1").Send(Of<v1::HeartbeatRequest>("1")); });
  pollfd caller{listener.get(), POLLIN};
  ASSERT_EQ(poll(&caller, 1, 60000), 1);
  const Descriptor link(accept(listener.get(), nullptr, nullptr));
  ASSERT_TRUE(SendPacket(link, ReceivePacket(link)));
  EXPECT_EQ(ReceivePacket(link), "");
  EXPECT_FALSE(taken.get());
  EXPECT_FALSE(Link("1", absl::Milliseconds(10)).Send(Of<v1::HeartbeatRequest>("1")));
}

TEST_F(BatcherTest, AnotherWorkerTakesOverFromOneThatEnds) {
  auto first = Start(kLong);
  const auto second = Start(absl::Milliseconds(20));
  first.reset();
  Await([&] { return Link("1").Send(Of<v1::HeartbeatRequest>("1")); });
}

}  // namespace
}  // namespace zerod
