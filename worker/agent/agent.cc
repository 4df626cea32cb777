#include "worker/agent/agent.h"

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "proto/rpc.h"
#include "worker/agent/heartbeat.h"
#include "worker/agent/rank_environment.h"
#include "worker/agent/subprocess.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

void ReportExit(const Connection& connection, const v1::RankId& rank, const std::string& how) {
  v1::ReportRankExitRequest request;
  *request.mutable_rank() = rank;
  request.set_how(how);
  v1::ReportRankExitResponse response;
  // If this is lost, the rank's lease runs out instead.
  v1::WorkerService::NewStub(connection.channel())
      ->ReportRankExit(connection.NewContext(absl::Minutes(1)).get(), request, &response);
}

std::string DescribeRankExit(const ExitStatus& status) {
  std::string how = status.Describe();
  if (status.signal == SIGKILL) how += ", perhaps because memory ran out";
  if (status.signal == 0 && status.code == 0) how += " before the job's end";
  return how;
}

// Null if it could not start, which the coordinator is told.
std::unique_ptr<Subprocess> StartRank(const AgentOptions& options, const Connection& connection,
                                      const v1::Assignment& assignment) {
  const v1::RankId& id = assignment.rank();
  const std::string threads = absl::StrCat(assignment.threads());
  const std::filesystem::path log = assignment.log_path();
  std::error_code ignored;  // Opening the log reports it.
  std::filesystem::create_directories(log.parent_path(), ignored);
  absl::StatusOr<std::unique_ptr<Subprocess>> rank = Subprocess::Start({
      .argv = {options.rank_program},
      .environment = {{kCoordinatorVariable, options.coordinator.address},
                      {kTokenVariable, options.coordinator.token},
                      {kJobVariable, id.job_id()},
                      {kGenerationVariable, absl::StrCat(id.generation())},
                      {kRankVariable, absl::StrCat(id.rank())},
                      {"OMP_NUM_THREADS", threads},
                      {"MKL_NUM_THREADS", threads}},
      .log = log,
      .ignore_sigint = true,
      .on_exit =
          [connection, id](const ExitStatus& status) {
            absl::FPrintF(stderr, "rank %d %s\n", id.rank(), status.Describe());
            ReportExit(connection, id, DescribeRankExit(status));
          },
  });
  if (!rank.ok()) {
    ReportExit(connection, id, absl::StrCat("did not start: ", rank.status().message()));
    return nullptr;
  }
  absl::FPrintF(stderr, "rank %d of job %s, generation %d, is process %d\n", id.rank(), id.job_id(),
                id.generation(), (*rank)->pid());
  return *std::move(rank);
}

}  // namespace

absl::Status RunAgent(const AgentOptions& options, StopSignals& signals) {
  ZEROD_ASSIGN_OR_RETURN(const Connection connection, Connection::Open(options.coordinator));
  const std::unique_ptr<v1::WorkerService::Stub> stub =
      v1::WorkerService::NewStub(connection.channel());
  const std::unique_ptr<grpc::ClientContext> context = connection.NewContext();
  const StopSignals::Handler leave(signals, [&context] { context->TryCancel(); });

  v1::RegisterWorkerRequest request;
  std::random_device entropy;
  request.mutable_worker()->set_name(options.name);
  request.mutable_worker()->set_incarnation(std::uniform_int_distribution<uint64_t>()(entropy));
  const auto stream = stub->RegisterWorker(context.get(), request);

  std::optional<Heartbeat> heartbeat;
  std::unique_ptr<Subprocess> rank;
  for (v1::RegisterWorkerResponse order; stream->Read(&order);) {
    if (!heartbeat) {
      v1::HeartbeatRequest beat;
      *beat.mutable_worker() = request.worker();
      heartbeat.emplace(connection, beat, absl::Seconds(order.heartbeat_seconds()));
      options.on_registered();
    }
    rank.reset();
    if (order.has_assignment()) rank = StartRank(options, connection, order.assignment());
  }
  rank.reset();
  const absl::Status end = FromGrpc(stream->Finish());
  if (signals.received() != 0) return absl::OkStatus();
  return {end.ok() ? absl::StatusCode::kUnavailable : end.code(),
          absl::StrCat(heartbeat ? "lost" : "cannot join", " the coordinator at ",
                       options.coordinator.address, ": ", end.message())};
}

}  // namespace zerod
