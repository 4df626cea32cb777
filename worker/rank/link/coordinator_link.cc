#include "worker/rank/link/coordinator_link.h"

#include <unistd.h>
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "host/environment.h"
#include "host/gpu.h"
#include "host/host.h"
#include "host/log_line.h"
#include "host/sandbox/confine.h"
#include "job/output/event_log.h"
#include "job/output/trackers.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "rpc/lease.h"
#include "rpc/rpc.h"
#include "rpc/tokens.h"
#include "storage/activity.h"
#include "storage/objects/cache.h"
#include "storage/objects/object_store.h"
#include "storage/objects/s3.h"
#include "worker/link/heartbeat.h"
#include "worker/rank/link/job_files.h"
#include "worker/rank/link/rank_report.h"
#include "worker/rank/link/tensor_uploads.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

using Stub = v1::WorkerService::Stub;

// From gRPC's "ipv4:10.0.0.1:7000" or "ipv6:%5B::1%5D:7000".
std::string IpOf(const std::string& peer) {
  const size_t start = peer.find(':') + 1;
  return absl::StrReplaceAll(peer.substr(start, peer.rfind(':') - start),
                             {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}, {"%25", "%"}});
}

// See worker/agent/rank_runner.h.
void AwaitGeneration() {
  int number = -1;
  if (!absl::SimpleAtoi(Variable(kWarmVariable), &number)) return;
  const Descriptor signal(number);
  if (char byte = 0; TEMP_FAILURE_RETRY(read(signal.get(), &byte, 1)) != 1) std::_Exit(0);
}

Replica ReplicaOf(const v1::Replica& proto) {
  Replica replica{proto.generation()};
  for (const v1::ReplicaShard& shard : proto.shards())
    replica.shards.push_back(
        {shard.store(), shard.host(), shard.partner(), shard.bytes(), shard.worker_lost()});
  return replica;
}

class GrpcLink final : public CoordinatorLink {
 public:
  GrpcLink(Connection connection, v1::RankId id)
      : connection_(std::move(connection)), id_(std::move(id)), uploads_(connection_) {}

  absl::Status Join(const std::string& token) {
    std::string peer;
    ZEROD_ASSIGN_OR_RETURN(const v1::JoinGenerationResponse joined,
                           Call(&Stub::JoinGeneration, v1::JoinGenerationRequest(), &peer));
    ZEROD_ASSIGN_OR_RETURN(assignment_.job, FromProto(joined.spec()));
    assignment_.description = DescriptionOf(joined.spec());
    assignment_.state = FromProto(joined.step_state());
    assignment_.rank = id_.rank();
    assignment_.world_size = joined.world_size();
    assignment_.local_rank = joined.local_rank();
    assignment_.coordinator_ip = IpOf(peer);
    assignment_.generation = id_.generation();
    assignment_.checkpoint_root = joined.checkpoint_root();
    assignment_.resume_from = joined.resume_from();
    assignment_.keep_checkpoints = assignment_.job.keep_checkpoints;
    assignment_.stored_out_dir = assignment_.job.out_dir;
    if (joined.has_replica()) assignment_.replica = ReplicaOf(joined.replica());
    assignment_.replica_key = joined.replica_key();
    assignment_.lease = Lease::WithInterval(absl::Seconds(joined.heartbeat_seconds())).length;
    v1::HeartbeatRequest beat;
    *beat.mutable_rank() = id_;
    const absl::Duration interval = absl::Seconds(joined.heartbeat_seconds());
    const auto link = [&] {
      return BatcherLink(Variable(kBatcherVariable), token, RankScope(id_), interval);
    };
    batcher_ = link();
    // A frozen worker cannot end its rank, which may be deep in a step or a write.
    heartbeat_.emplace(connection_, beat, interval, link(), [] { std::_Exit(1); });
    if (absl::Status reached = ReachJobFiles(assignment_); !reached.ok()) {
      if (absl::IsInvalidArgument(reached)) Fail(reached).IgnoreError();
      return reached;
    }

    writes_report_ = joined.writes_report();
    *status_.mutable_step_state() = joined.step_state();
    status_.set_recoveries(joined.recoveries());
    status_.set_repeated_steps(joined.repeated_steps());
    if (joined.has_evaluation()) *status_.mutable_evaluation() = joined.evaluation();
    if (id_.rank() != 0) return absl::OkStatus();
    if (!writes_report_) return StartTrackers(assignment_.job.config_json);
    ZEROD_RETURN_IF_ERROR(
        DownloadIfThere(std::filesystem::path(assignment_.stored_out_dir) / kMetricsFile));
    // A script has yet to say at which step it is.
    const int64_t step = assignment_.job.script() != nullptr ? kEveryStep : assignment_.state.step;
    absl::StatusOr<RankReport> report = RankReport::Open(
        assignment_.job, step, [this] { return CheckCurrent(); },
        [this](int64_t after_step) { return ReadSteps(after_step); });
    if (report.ok()) {
      report_.emplace(*std::move(report));
      return StartTrackers(assignment_.job.config_json);
    }
    if (absl::IsInvalidArgument(report.status())) Fail(report.status()).IgnoreError();
    return report.status();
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

  absl::Status BeginTraining(const std::string& config_json, const StepState& state) override {
    v1::BeginTrainingRequest request;
    request.set_config_json(config_json);
    *request.mutable_step_state() = ToProto(state);
    ZEROD_RETURN_IF_ERROR(Call(&Stub::BeginTraining, std::move(request)).status());
    status_.set_repeated_steps(status_.repeated_steps() +
                               std::max<int64_t>(status_.step_state().step() - state.step, 0));
    *status_.mutable_step_state() = ToProto(state);
    if (report_) ZEROD_RETURN_IF_ERROR(report_->RollBack(state.step));
    return StartTrackers(config_json);
  }

  absl::StatusOr<StepDecision> ReportStep(const StepReport& report, const RankUsage& usage,
                                          const std::optional<ReplicaOffer>& offer) override {
    v1::ReportStepRequest request;
    if (offer) {
      request.mutable_offer()->set_obstacle(offer->obstacle);
      request.mutable_offer()->set_due(offer->due);
    }
    *request.mutable_report() = ToProto(report);
    request.mutable_usage()->set_memory_bytes(ResidentBytes());
    request.mutable_usage()->set_peak_memory_bytes(PeakResidentBytes());
    request.mutable_usage()->set_compute_seconds(absl::ToDoubleSeconds(usage.compute));
    request.mutable_usage()->set_wait_seconds(absl::ToDoubleSeconds(usage.wait));
    *request.mutable_rank() = id_;
    const std::optional<v1::ReportStepResponse> batched = batcher_.Send(request);
    ZEROD_ASSIGN_OR_RETURN(const v1::ReportStepResponse response,
                           batched ? *batched : Call(&Stub::ReportStep, std::move(request)));
    *status_.mutable_step_state() = response.decision().next();
    const v1::StepOrders& sent = response.orders();
    instructions_ = {.save = sent.save(),
                     .replicate = sent.replicate(),
                     .stop = sent.stop(),
                     .lr_journal = sent.lr_journal()};
    for (const v1::ParameterOrder& wanted : sent.parameters()) {
      instructions_.parameters.push_back({wanted.task_id(), wanted.name()});
    }
    if (report_) {
      v1::StepRecord record;
      *record.mutable_decision() = response.decision();
      record.set_seconds(response.seconds());
      record.set_workers(assignment_.world_size);
      report_->Add(std::move(record));
    }
    return FromProto(response.decision());
  }

  StepInstructions instructions() const override { return instructions_; }

  void SendTensor(uint64_t task_id, absl::StatusOr<TensorCopy> copy) override {
    uploads_.Start(task_id, std::move(copy));
  }

  absl::Status ReportEvaluation(int64_t step, double loss, int64_t targets) override {
    v1::ReportEvaluationRequest request;
    request.mutable_evaluation()->set_step(step);
    request.mutable_evaluation()->set_loss(loss);
    request.mutable_evaluation()->set_targets(targets);
    *status_.mutable_evaluation() = request.evaluation();
    ZEROD_RETURN_IF_ERROR(Call(&Stub::ReportEvaluation, std::move(request)).status());
    if (report_) report_->AddEvaluation(step, loss);
    return absl::OkStatus();
  }

  void ShowProgress(std::function<RankProgress()> get) override {
    if (!heartbeat_) return;
    if (!get) return heartbeat_->Amend(nullptr);
    heartbeat_->Amend([get = std::move(get)](v1::HeartbeatRequest& beat) {
      const RankProgress progress = get();
      beat.set_collective(progress.collective);
      beat.set_collective_label(progress.label);
      beat.set_work(Activity::done());
      beat.set_replaceable(progress.in_training_loop && !Activity::waits());
    });
  }

  absl::StatusOr<bool> ReportReplica(int64_t step,
                                     const absl::StatusOr<ReplicaShard>& shard) override {
    v1::ReportReplicaRequest request;
    request.set_step(step);
    if (shard.ok()) {
      request.mutable_shard()->set_store(shard->store);
      request.mutable_shard()->set_host(shard->host);
      request.mutable_shard()->set_partner(shard->partner);
      request.mutable_shard()->set_bytes(shard->bytes);
    } else {
      request.set_failure(absl::StrCat("cannot copy its shard: ",
                                       shard.status().message().substr(0, kLongestMessage)));
    }
    ZEROD_ASSIGN_OR_RETURN(const v1::ReportReplicaResponse response,
                           Call(&Stub::ReportReplica, std::move(request)));
    return response.whole();
  }

  absl::Status CheckCurrent() override {
    return Call(&Stub::Heartbeat, v1::HeartbeatRequest()).status();
  }

  absl::Status CommitCheckpoint(int64_t step, const std::string& path) override {
    if (report_) ZEROD_RETURN_IF_ERROR(report_->Sync());
    // The coordinator has the steps too, and the next save tries again.
    if (const absl::Status stored = UploadReports(); !stored.ok())
      absl::FPrintF(stderr, "warning: %s\n", stored.message());
    v1::CommitCheckpointRequest request;
    request.set_step(step);
    request.set_path(path);
    return Call(&Stub::CommitCheckpoint, std::move(request)).status();
  }

  absl::StatusOr<std::vector<std::string>> ListNeededCheckpoints() override {
    ZEROD_ASSIGN_OR_RETURN(const v1::ListNeededCheckpointsResponse response,
                           Call(&Stub::ListNeededCheckpoints, v1::ListNeededCheckpointsRequest()));
    return std::vector<std::string>(response.paths().begin(), response.paths().end());
  }

  absl::Status ReportSaveFailure(int64_t step, const std::string& message) override {
    v1::ReportSaveFailureRequest request;
    request.set_step(step);
    request.set_message(message.substr(0, kLongestMessage));
    return Call(&Stub::ReportSaveFailure, std::move(request)).status();
  }

  absl::Status ReportResultFailure(const std::string& message) override {
    v1::ReportSaveFailureRequest request;
    request.set_step(assignment_.job.steps);
    request.set_message(message.substr(0, kLongestMessage));
    request.set_of_result(true);
    return Call(&Stub::ReportSaveFailure, std::move(request)).status();
  }

  // The worker kills this process as soon as the generation ends, so these complete the log first.
  absl::StatusOr<AfterStop> Leave() override {
    std::fflush(nullptr);
    uploads_.Drain();
    v1::LeaveGenerationRequest request;
    request.set_step(status_.step_state().step());
    absl::Status status = Call(&Stub::LeaveGeneration, std::move(request)).status();
    if (status.ok()) return AfterStop::kGoOn;
    if (absl::IsAborted(status)) return AfterStop::kExit;
    return status;
  }

  absl::Status Finish(const RankResult& result) override {
    std::fflush(nullptr);
    uploads_.Drain();
    const JobSpec& job = assignment_.job;
    v1::FinishRankRequest request;
    if (result.best.step > 0) {
      request.mutable_best()->set_step(result.best.step);
      request.mutable_best()->set_loss(result.best.loss);
      *status_.mutable_result()->mutable_best() = request.best();
    }
    if (writes_report_ &&
        (job.script() != nullptr || job.patience > 0 || status_.step_state().step() == job.steps)) {
      ZEROD_RETURN_IF_ERROR(WriteSummary(result));
    }
    ObjectStore::SetPatience(kLongOutage);
    if (id_.rank() == 0) ZEROD_RETURN_IF_ERROR(UploadReports());
    if (trackers_) trackers_->Finish();
    request.set_weights_hash(result.weights_hash);
    request.set_peak_rss_bytes(result.peak_rss_bytes);
    return Call(&Stub::FinishRank, std::move(request)).status();
  }

  absl::Status Fail(const absl::Status& cause) override {
    std::fflush(nullptr);
    absl::FPrintF(stderr, "%srank %d failed: %s\n", LogTime(), id_.rank(), cause.ToString());
    v1::FailRankRequest request;
    request.set_code(cause.raw_code());
    request.set_message(cause.message().substr(0, kLongestMessage));
    return Call(&Stub::FailRank, std::move(request)).status();
  }

 private:
  absl::Status UploadReports() const {
    const std::filesystem::path out = assignment_.stored_out_dir;
    if (!IsUrl(out.native())) return absl::OkStatus();
    ZEROD_ASSIGN_OR_RETURN(const TrainConfig config, ParseConfig(assignment_.job.config_json, 1));
    if (config.tensorboard.enabled)
      ZEROD_RETURN_IF_ERROR(Upload(TensorBoardDir(config.tensorboard, out)));
    return writes_report_ ? UploadReport(out) : absl::OkStatus();
  }

  // On rank 0. If another process writes the report, that one finds the settings.
  absl::Status StartTrackers(const std::string& config_json) {
    if (!ParseConfig(config_json, assignment_.world_size).value_or(TrainConfig()).has_trackers)
      return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(WriteTrackerSettings(assignment_.job, config_json));
    if (!writes_report_ || trackers_) return absl::OkStatus();
    trackers_
        .emplace(assignment_.job.out_dir,
                 [](const std::string& line) { absl::FPrintF(stderr, "%s\n", line); })
        .StartIfWanted();
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(int64_t after_step) {
    v1::ReadStepsRequest request;
    request.set_after_step(after_step);
    ZEROD_ASSIGN_OR_RETURN(const v1::ReadStepsResponse response,
                           Call(&Stub::ReadSteps, std::move(request)));
    return std::vector<v1::StepRecord>(response.steps().begin(), response.steps().end());
  }

  // Every rank has a part in it.
  absl::Status WriteSummary(const RankResult& result) {
    ZEROD_RETURN_IF_ERROR(
        StoreSet(absl::StrCat("peak/", id_.rank()), absl::StrCat(result.peak_rss_bytes)));
    if (!report_) return absl::OkStatus();
    status_.mutable_result()->set_weights_hash(result.weights_hash);
    for (int rank = 0; rank < assignment_.world_size; ++rank) {
      ZEROD_ASSIGN_OR_RETURN(const std::string text, StoreGet(absl::StrCat("peak/", rank)));
      int64_t peak = 0;
      status_.mutable_result()->add_peak_rss_bytes(absl::SimpleAtoi(text, &peak) ? peak : 0);
    }
    return report_->WriteSummary(status_);
  }

  // No deadline: a peer's step may take any time, and the leases catch one that is frozen. Every
  // call is safe to repeat.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                Request request, std::string* peer = nullptr) {
    *request.mutable_rank() = id_;
    while (true) {
      Response response;
      const std::unique_ptr<grpc::ClientContext> context = connection_.NewContext();
      absl::Status status =
          FromGrpc((Stub(connection_.channel()).*method)(context.get(), request, &response));
      if (peer != nullptr) *peer = context->peer();
      if (status.ok()) return response;
      if (!absl::IsUnavailable(status)) return status;
      absl::SleepFor(kRetryPause);
    }
  }

  const Connection connection_;
  const v1::RankId id_;
  RankAssignment assignment_;
  v1::JobStatus status_;  // As far as this rank knows it.
  StepInstructions instructions_;
  bool writes_report_ = false;
  std::optional<RankReport> report_;  // Rank 0's.
  std::optional<Trackers> trackers_;
  TensorUploads uploads_;
  BatcherLink batcher_;
  std::optional<Heartbeat> heartbeat_;
};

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
  AwaitGeneration();
  UseS3();
  ObjectStore::SetPatience(kLongOutage);
  v1::RankId id;
  id.set_job_id(Variable(kJobVariable));
  id.set_generation(generation);
  id.set_rank(rank);
  ZEROD_ASSIGN_OR_RETURN(const Endpoint endpoint,
                         EndpointFromEnvironment(Variable(kCoordinatorVariable)));
  // Before gRPC starts its threads.
  ZEROD_RETURN_IF_ERROR(Confine(Roots::FromEnvironment(),
                                {std::filesystem::path(endpoint.credentials) / kCaFile},
                                WorkersDevice() == "cuda" ? Devices::kGpus : Devices::kNone));
  ZEROD_ASSIGN_OR_RETURN(Connection connection, Connection::Open(endpoint));
  auto link = std::make_unique<GrpcLink>(std::move(connection), std::move(id));
  ZEROD_RETURN_IF_ERROR(link->Join(endpoint.token));
  return link;
}

}  // namespace zerod
