// The gRPC handlers. Each checks the caller's role, calls the coordinator and passes its answer on.

#include "server/rpc_server.h"

#include <memory>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rpc/rpc.h"
#include "server/strand.h"
#include "zerod/v1/control.grpc.pb.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

// Writes a stream's messages one at a time, so a slow reader holds up nothing but itself.
template <typename Place, typename Response>
class StreamReactor final : public grpc::ServerWriteReactor<Response> {
 public:
  template <typename Request>
  StreamReactor(Coordinator& coordinator, Strand& strand, const absl::Status& allowed,
                const Request* request)
      : coordinator_(coordinator), strand_(strand) {
    if (!allowed.ok()) {
      this->Finish(ToGrpc(allowed));
      return;
    }
    strand_.Run([this, request] {
      absl::StatusOr<std::shared_ptr<Place>> place = coordinator_.Open(*request);
      if (!place.ok()) {
        this->Finish(ToGrpc(place.status()));
        return;
      }
      place_ = *std::move(place);
      AskForNext();
    });
  }

  void OnWriteDone(bool ok) override {
    if (ok) {
      strand_.Run([this] { AskForNext(); });
    } else {
      this->Finish(grpc::Status::CANCELLED);
    }
  }

  void OnCancel() override {
    strand_.Run([this] { Close(); });
  }

  void OnDone() override {
    strand_.Run([this] {
      Close();
      delete this;
    });
  }

 private:
  void Close() {
    if (place_) coordinator_.Close(*place_);
  }

  void AskForNext() {
    Reply<Response> write = [this](absl::StatusOr<Response> next) {
      if (next.ok()) {
        message_ = *std::move(next);
        this->StartWrite(&message_);
      } else if (next.status() == EndOfStream()) {
        this->Finish(grpc::Status::OK);
      } else {
        this->Finish(ToGrpc(next.status()));
      }
    };
    coordinator_.Next(place_, std::move(write));
  }

  Coordinator& coordinator_;
  Strand& strand_;
  std::shared_ptr<Place> place_;
  Response message_;
};

// The three shapes of call. No handler reaches the coordinator but through one of them.
class Gate {
 public:
  Gate(Coordinator& coordinator, const Access& access)
      : coordinator_(coordinator), access_(access) {}

  template <typename Request, typename Response>
  Unary* Call(Context* context, Role role, const Request* request, Response* response,
              absl::StatusOr<Response> (Coordinator::*method)(const Request&)) const {
    return Admit(context, role, [this, request, response, method](Unary* reactor) {
      ReplyTo(reactor, response)((coordinator_.*method)(*request));
    });
  }

  template <typename Request, typename Response>
  Unary* Call(Context* context, Role role, const Request* request, Response* response,
              absl::Status (Coordinator::*method)(const Request&, Reply<Response>)) const {
    return Admit(context, role, [this, request, response, method](Unary* reactor) {
      const absl::Status status = (coordinator_.*method)(*request, ReplyTo(reactor, response));
      if (!status.ok()) reactor->Finish(ToGrpc(status));
    });
  }

  template <typename Place, typename Response, typename Request>
  grpc::ServerWriteReactor<Response>* Stream(Context* context, Role role,
                                             const Request* request) const {
    return new StreamReactor<Place, Response>(coordinator_, strand_, Check(*context, role),
                                              request);
  }

 private:
  template <typename Work>
  Unary* Admit(Context* context, Role role, const Work& work) const {
    Unary* reactor = context->DefaultReactor();
    if (const absl::Status allowed = Check(*context, role); allowed.ok()) {
      strand_.Run([work, reactor] { work(reactor); });
    } else {
      reactor->Finish(ToGrpc(allowed));
    }
    return reactor;
  }

  absl::Status Check(const Context& context, Role role) const {
    const auto header = context.client_metadata().find(kAuthorizationHeader);
    return access_.CheckHeader(header == context.client_metadata().end()
                                   ? std::string_view()
                                   : std::string_view(header->second.data(), header->second.size()),
                               role);
  }

  template <typename Response>
  static Reply<Response> ReplyTo(Unary* reactor, Response* response) {
    return [reactor, response](absl::StatusOr<Response> answer) {
      const grpc::Status status = ToGrpc(answer.status());
      if (answer.ok()) *response = *std::move(answer);
      reactor->Finish(status);
    };
  }

  Coordinator& coordinator_;
  const Access& access_;
  mutable Strand strand_;
};

#define ZEROD_UNARY_HANDLER(Name, role)                                                         \
  Unary* Name(Context* context, const v1::Name##Request* request, v1::Name##Response* response) \
      override {                                                                                \
    return gate_.Call(context, role, request, response, &Coordinator::Name);                    \
  }

#define ZEROD_STREAM_HANDLER(Name, role, Place)                                                   \
  grpc::ServerWriteReactor<v1::Name##Response>* Name(Context* context,                            \
                                                     const v1::Name##Request* request) override { \
    return gate_.Stream<Place, v1::Name##Response>(context, role, request);                       \
  }

class ControlHandlers final : public v1::ControlService::CallbackService {
 public:
  explicit ControlHandlers(const Gate& gate) : gate_(gate) {}

  ZEROD_UNARY_HANDLER(GetJob, Role::kViewer)
  ZEROD_UNARY_HANDLER(ListJobs, Role::kViewer)
  ZEROD_UNARY_HANDLER(ListCheckpoints, Role::kViewer)
  ZEROD_UNARY_HANDLER(ListWorkers, Role::kViewer)
  ZEROD_STREAM_HANDLER(WatchJob, Role::kViewer, Watch)
  ZEROD_STREAM_HANDLER(ReadLog, Role::kViewer, Relay)

  ZEROD_UNARY_HANDLER(SubmitJob, Role::kOperator)
  ZEROD_UNARY_HANDLER(SaveJob, Role::kOperator)
  ZEROD_UNARY_HANDLER(ResizeJob, Role::kOperator)
  ZEROD_UNARY_HANDLER(PauseJob, Role::kOperator)
  ZEROD_UNARY_HANDLER(ResumeJob, Role::kOperator)
  ZEROD_UNARY_HANDLER(CancelJob, Role::kOperator)
  ZEROD_UNARY_HANDLER(SetLearningRate, Role::kOperator)
  ZEROD_UNARY_HANDLER(DrainWorker, Role::kOperator)
  ZEROD_UNARY_HANDLER(DeleteCheckpoint, Role::kOperator)
  ZEROD_UNARY_HANDLER(ExportCheckpoint, Role::kOperator)
  ZEROD_UNARY_HANDLER(ListFiles, Role::kOperator)
  ZEROD_STREAM_HANDLER(ReadFile, Role::kOperator, Relay)
  ZEROD_STREAM_HANDLER(GetParameter, Role::kOperator, Relay)

 private:
  const Gate& gate_;
};

class WorkerHandlers final : public v1::WorkerService::CallbackService {
 public:
  explicit WorkerHandlers(const Gate& gate) : gate_(gate) {}

  ZEROD_STREAM_HANDLER(RegisterWorker, Role::kWorker, WorkerSession)
  ZEROD_UNARY_HANDLER(RetireWorker, Role::kWorker)
  ZEROD_UNARY_HANDLER(Heartbeat, Role::kWorker)
  ZEROD_UNARY_HANDLER(ReportRankExit, Role::kWorker)
  ZEROD_UNARY_HANDLER(JoinGeneration, Role::kWorker)
  ZEROD_UNARY_HANDLER(StoreSet, Role::kWorker)
  ZEROD_UNARY_HANDLER(StoreGet, Role::kWorker)
  ZEROD_UNARY_HANDLER(ReportStep, Role::kWorker)
  ZEROD_UNARY_HANDLER(ReportEvaluation, Role::kWorker)
  ZEROD_UNARY_HANDLER(CommitCheckpoint, Role::kWorker)
  ZEROD_UNARY_HANDLER(ReportSaveFailure, Role::kWorker)
  ZEROD_UNARY_HANDLER(LeaveGeneration, Role::kWorker)
  ZEROD_UNARY_HANDLER(FinishRank, Role::kWorker)
  ZEROD_UNARY_HANDLER(FailRank, Role::kWorker)
  ZEROD_UNARY_HANDLER(RelayChunk, Role::kWorker)
  ZEROD_UNARY_HANDLER(FinishTask, Role::kWorker)

 private:
  const Gate& gate_;
};

struct Services {
  Services(Coordinator& coordinator, const Access& access) : gate(coordinator, access) {}

  Gate gate;
  ControlHandlers control{gate};
  WorkerHandlers worker{gate};
  std::unique_ptr<grpc::Server> server;
};

std::shared_ptr<grpc::ServerCredentials> Credentials(const Access& access) {
  if (!access.tls()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({access.key(), access.certificate()});
  return grpc::SslServerCredentials(tls);
}

}  // namespace

absl::StatusOr<RpcServer> ServeRpcs(Coordinator& coordinator, const Address& listen,
                                    const Access& access) {
  // Only reflection takes a thread for a call, and it needs no token.
  constexpr int kReflectionThreads = 4;
  static absl::NoDestructor<Services> services(coordinator, access);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const std::string address = absl::StrCat(listen.host, ":", listen.port);
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, Credentials(access), &port);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kReflectionThreads));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  // Otherwise two coordinators could share a port, and each get some of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepaliveMilliseconds / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // A laptop that is closed ends no watch.
  if (!listen.loopback) {
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 6 * kKeepaliveMilliseconds);
  }
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.RegisterService(&services->control);
  builder.RegisterService(&services->worker);
  services->server = builder.BuildAndStart();
  if (services->server == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", address, ": is it in use?"));
  }
  for (const char* name :
       {v1::ControlService::service_full_name(), v1::WorkerService::service_full_name()}) {
    services->server->GetHealthCheckService()->SetServingStatus(name, true);
  }
  return RpcServer{absl::StrCat(listen.host, ":", port), [] { services->server->Shutdown(); }};
}

}  // namespace zerod
