#include "worker/rank/coordinator_link.h"

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "proto/convert.h"
#include "proto/rpc.h"
#include "worker/agent/heartbeat.h"
#include "worker/agent/rank_environment.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

using Stub = v1::WorkerService::Stub;

constexpr size_t kLongestMessage = 4000;  // The log has the rest.

class GrpcLink final : public CoordinatorLink {
 public:
  GrpcLink(Connection connection, v1::RankId id)
      : connection_(std::move(connection)),
        stub_(v1::WorkerService::NewStub(connection_.channel())),
        id_(std::move(id)) {}

  absl::Status Join() {
    ZEROD_ASSIGN_OR_RETURN(const v1::JoinGenerationResponse joined,
                           Call(&Stub::JoinGeneration, v1::JoinGenerationRequest()));
    ZEROD_ASSIGN_OR_RETURN(assignment_.job, FromProto(joined.spec()));
    assignment_.state = FromProto(joined.step_state());
    assignment_.rank = id_.rank();
    assignment_.world_size = joined.world_size();
    assignment_.local_rank = joined.local_rank();
    assignment_.loopback = true;  // A Connection goes nowhere else.
    assignment_.generation = id_.generation();
    assignment_.checkpoint_root = joined.checkpoint_root();
    assignment_.resume_from = joined.resume_from();
    assignment_.keep_checkpoints = assignment_.job.keep_checkpoints;
    v1::HeartbeatRequest beat;
    *beat.mutable_rank() = id_;
    // A frozen worker cannot end its rank, which may be deep in a step or a write.
    heartbeat_.emplace(connection_, beat, absl::Seconds(joined.heartbeat_seconds()),
                       [] { std::_Exit(1); });
    return absl::OkStatus();
  }

  const RankAssignment& assignment() const override { return assignment_; }

  absl::Status StoreSet(const std::string& key, const std::string& value) override {
    v1::StoreSetRequest request;
    request.set_key(key);
    request.set_value(value);
    return Call(&Stub::StoreSet, std::move(request)).status();
  }

  absl::StatusOr<std::string> StoreGet(const std::string& key) override {
    v1::StoreGetRequest request;
    request.set_key(key);
    ZEROD_ASSIGN_OR_RETURN(const v1::StoreGetResponse response,
                           Call(&Stub::StoreGet, std::move(request)));
    return response.value();
  }

  absl::StatusOr<StepDecision> ReportStep(const StepReport& report) override {
    v1::ReportStepRequest request;
    *request.mutable_report() = ToProto(report);
    ZEROD_ASSIGN_OR_RETURN(const v1::ReportStepResponse response,
                           Call(&Stub::ReportStep, std::move(request)));
    step_ = report.step;
    orders_ = {.save = response.orders().save(), .stop = response.orders().stop()};
    return FromProto(response.decision());
  }

  StepOrders orders() const override { return orders_; }

  absl::Status CheckCurrent() override {
    return Call(&Stub::Heartbeat, v1::HeartbeatRequest()).status();
  }

  absl::Status CommitCheckpoint(int64_t step, const std::string& path) override {
    v1::CommitCheckpointRequest request;
    request.set_step(step);
    request.set_path(path);
    return Call(&Stub::CommitCheckpoint, std::move(request)).status();
  }

  absl::Status ReportSaveFailure(int64_t step, const std::string& message) override {
    v1::ReportSaveFailureRequest request;
    request.set_step(step);
    request.set_message(message.substr(0, kLongestMessage));
    return Call(&Stub::ReportSaveFailure, std::move(request)).status();
  }

  // The worker kills this process as soon as the generation ends, so these complete the log first.
  absl::StatusOr<AfterStop> Leave() override {
    std::fflush(nullptr);
    v1::LeaveGenerationRequest request;
    request.set_step(step_);
    absl::Status status = Call(&Stub::LeaveGeneration, std::move(request)).status();
    if (status.ok()) return AfterStop::kGoOn;
    if (absl::IsAborted(status)) return AfterStop::kExit;
    return status;
  }

  absl::Status Finish(const RankResult& result) override {
    std::fflush(nullptr);
    v1::FinishRankRequest request;
    request.set_weights_hash(result.weights_hash);
    request.set_peak_rss_bytes(result.peak_rss_bytes);
    return Call(&Stub::FinishRank, std::move(request)).status();
  }

  absl::Status Fail(const absl::Status& cause) override {
    std::fflush(nullptr);
    absl::FPrintF(stderr, "rank %d failed: %s\n", id_.rank(), cause.ToString());
    v1::FailRankRequest request;
    request.set_code(cause.raw_code());
    request.set_message(cause.message().substr(0, kLongestMessage));
    return Call(&Stub::FailRank, std::move(request)).status();
  }

 private:
  // No deadline: a peer's step may take any time, and the leases catch one that is frozen. Every
  // call is safe to repeat.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                Request request) {
    *request.mutable_rank() = id_;
    while (true) {
      Response response;
      absl::Status status =
          FromGrpc((*stub_.*method)(connection_.NewContext().get(), request, &response));
      if (status.ok()) return response;
      if (!absl::IsUnavailable(status)) return status;
      absl::SleepFor(kRetryPause);
    }
  }

  const Connection connection_;
  const std::unique_ptr<Stub> stub_;
  const v1::RankId id_;
  RankAssignment assignment_;
  int64_t step_ = 0;  // Of the latest decision.
  StepOrders orders_;
  std::optional<Heartbeat> heartbeat_;
};

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorLink>> CoordinatorLink::FromEnvironment() {
  int64_t generation = 0;
  int rank = 0;
  if (!absl::SimpleAtoi(Variable(kGenerationVariable), &generation) ||
      !absl::SimpleAtoi(Variable(kRankVariable), &rank)) {
    return absl::FailedPreconditionError(absl::StrCat("only zerod-worker starts this program (",
                                                      kGenerationVariable, " and ", kRankVariable,
                                                      " are not set): run `zerod train`"));
  }
  v1::RankId id;
  id.set_job_id(Variable(kJobVariable));
  id.set_generation(generation);
  id.set_rank(rank);
  ZEROD_ASSIGN_OR_RETURN(std::string token, TokenFromEnvironment());
  ZEROD_ASSIGN_OR_RETURN(
      Connection connection,
      Connection::Open({.address = Variable(kCoordinatorVariable), .token = std::move(token)}));
  auto link = std::make_unique<GrpcLink>(std::move(connection), std::move(id));
  ZEROD_RETURN_IF_ERROR(link->Join());
  return link;
}

}  // namespace zerod
