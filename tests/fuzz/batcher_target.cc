#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rpc/tokens.h"
#include "tests/fuzz/targets.h"
#include "worker/agent/batcher.h"
#include "worker/link/batcher_link.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod::fuzz {
namespace {

// A batcher, whose coordinator refuses every call.
class BatchingHost {
 public:
  BatchingHost() {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .RegisterService(&service_)
                  .BuildAndStart();
    worker_ = {absl::StrCat("127.0.0.1:", port), RandomToken().value()};
    batcher_.emplace(worker_, Connection::Open(worker_).value(), absl::Hours(24));
    while (!Connect().valid()) absl::SleepFor(absl::Milliseconds(1));
  }

  Descriptor Connect() const { return ConnectToBatcher(BatcherName(worker_), absl::Minutes(1)); }
  std::string TokenFor(std::string_view scope) const {
    return scope.empty() ? worker_.token : DeriveToken(worker_.token, scope);
  }

 private:
  v1::WorkerService::Service service_;
  std::unique_ptr<grpc::Server> server_;
  Endpoint worker_;
  std::optional<Batcher> batcher_;
};

// The parts are a scope, what spoils the token if it is not empty, and then the calls.
std::vector<std::string> BatcherSeeds() {
  v1::HeartbeatRequest beat;
  beat.mutable_rank()->set_job_id("7");
  beat.mutable_rank()->set_generation(2);
  v1::ReportStepRequest report;
  *report.mutable_rank() = beat.rank();
  report.mutable_report()->set_step(3);
  std::vector<std::string> seeds;
  for (const std::string& scope : {RankScope(beat.rank()), std::string()}) {
    seeds.push_back(
        absl::StrJoin(std::vector<std::string>{scope, "", "h" + beat.SerializeAsString(),
                                               "r" + report.SerializeAsString()},
                      kNextPart));
  }
  return seeds;
}

// The scope of the rank that a call speaks for.
template <typename Request>
std::string ScopeOfCall(std::string_view packet) {
  Request request;
  Require(request.ParseFromString(packet.substr(1)), "only a whole call is answered");
  return RankScope(request.rank());
}

absl::Status RunBatcher(std::string_view input) {
  static const BatchingHost& host = *new BatchingHost;
  const std::vector<std::string_view> parts = absl::StrSplit(input, kNextPart);
  if (parts.size() < 3) return absl::InvalidArgumentError("no call");
  const std::string_view scope = parts[0];
  const Descriptor link = host.Connect();
  Require(SendPacket(link, absl::StrCat(std::string(kBatcherNonceBytes, 'n'), scope)),
          "the batcher still serves");
  if (ReceivePacket(link).empty()) return absl::InvalidArgumentError("the scope is refused");
  SendPacket(link, absl::StrCat(host.TokenFor(scope), parts[1]));
  for (const std::string_view packet : std::span(parts).subspan(2)) {
    if (!SendPacket(link, packet) || ReceivePacket(link).empty())
      return absl::InvalidArgumentError("the batcher has hung up");
    Require(parts[1].empty(), "only the right token is served");
    const std::string spoken_for = BatcherTag{packet[0]} == BatcherTag::kReport
                                       ? ScopeOfCall<v1::ReportStepRequest>(packet)
                                       : ScopeOfCall<v1::HeartbeatRequest>(packet);
    Require(scope.empty() || scope == spoken_for, "a rank speaks only for its own generation");
  }
  return absl::OkStatus();
}

}  // namespace

const Target kBatcher = {"batcher", BatcherSeeds, RunBatcher};

}  // namespace zerod::fuzz
