// The gRPC handlers. Each checks the token, calls the coordinator and passes its answer on.

#include "server/rpc_server.h"

#include <memory>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "proto/rpc.h"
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
  StreamReactor(Coordinator& coordinator, absl::StatusOr<std::shared_ptr<Place>> place)
      : coordinator_(coordinator) {
    if (!place.ok()) {
      this->Finish(ToGrpc(place.status()));
      return;
    }
    place_ = *std::move(place);
    AskForNext();
  }

  void OnWriteDone(bool ok) override {
    if (ok) {
      AskForNext();
    } else {
      this->Finish(grpc::Status::CANCELLED);
    }
  }

  void OnCancel() override {
    if (place_) coordinator_.Close(*place_);
  }

  void OnDone() override {
    if (place_) coordinator_.Close(*place_);
    delete this;
  }

 private:
  void AskForNext() {
    coordinator_.Next(place_, [this](absl::StatusOr<Response> next) {
      if (next.ok()) {
        message_ = *std::move(next);
        this->StartWrite(&message_);
      } else if (next.status() == Coordinator::EndOfStream()) {
        this->Finish(grpc::Status::OK);
      } else {
        this->Finish(ToGrpc(next.status()));
      }
    });
  }

  Coordinator& coordinator_;
  std::shared_ptr<Place> place_;
  Response message_;
};

// The three shapes of call. No handler reaches the coordinator but through one of them.
class Gate {
 public:
  Gate(Coordinator& coordinator, std::string token)
      : coordinator_(coordinator), token_(std::move(token)) {}

  template <typename Request, typename Response>
  Unary* Call(Context* context, const Request* request, Response* response,
              absl::StatusOr<Response> (Coordinator::*method)(const Request&)) const {
    const absl::Status allowed = CheckToken(*context, token_);
    Unary* reactor = context->DefaultReactor();
    ReplyTo(reactor, response)(allowed.ok() ? (coordinator_.*method)(*request) : allowed);
    return reactor;
  }

  template <typename Request, typename Response>
  Unary* Call(Context* context, const Request* request, Response* response,
              absl::Status (Coordinator::*method)(const Request&, Reply<Response>)) const {
    absl::Status status = CheckToken(*context, token_);
    Unary* reactor = context->DefaultReactor();
    if (status.ok()) status = (coordinator_.*method)(*request, ReplyTo(reactor, response));
    if (!status.ok()) reactor->Finish(ToGrpc(status));
    return reactor;
  }

  template <typename Place, typename Response, typename Request>
  grpc::ServerWriteReactor<Response>* Stream(Context* context, const Request* request) const {
    const absl::Status allowed = CheckToken(*context, token_);
    return new StreamReactor<Place, Response>(coordinator_,
                                              allowed.ok() ? coordinator_.Open(*request) : allowed);
  }

 private:
  template <typename Response>
  static Reply<Response> ReplyTo(Unary* reactor, Response* response) {
    return [reactor, response](absl::StatusOr<Response> answer) {
      const grpc::Status status = ToGrpc(answer.status());
      if (answer.ok()) *response = *std::move(answer);
      reactor->Finish(status);
    };
  }

  Coordinator& coordinator_;
  const std::string token_;
};

#define ZEROD_UNARY_HANDLER(Name)                                                               \
  Unary* Name(Context* context, const v1::Name##Request* request, v1::Name##Response* response) \
      override {                                                                                \
    return gate_.Call(context, request, response, &Coordinator::Name);                          \
  }

class ControlHandlers final : public v1::ControlService::CallbackService {
 public:
  explicit ControlHandlers(const Gate& gate) : gate_(gate) {}

  ZEROD_UNARY_HANDLER(SubmitJob)
  ZEROD_UNARY_HANDLER(GetJob)
  ZEROD_UNARY_HANDLER(SaveJob)
  ZEROD_UNARY_HANDLER(ResizeJob)
  ZEROD_UNARY_HANDLER(PauseJob)

  grpc::ServerWriteReactor<v1::WatchJobResponse>* WatchJob(
      Context* context, const v1::WatchJobRequest* request) override {
    return gate_.Stream<Coordinator::Watch, v1::WatchJobResponse>(context, request);
  }

 private:
  const Gate& gate_;
};

class WorkerHandlers final : public v1::WorkerService::CallbackService {
 public:
  explicit WorkerHandlers(const Gate& gate) : gate_(gate) {}

  ZEROD_UNARY_HANDLER(RetireWorker)
  ZEROD_UNARY_HANDLER(Heartbeat)
  ZEROD_UNARY_HANDLER(ReportRankExit)
  ZEROD_UNARY_HANDLER(JoinGeneration)
  ZEROD_UNARY_HANDLER(StoreSet)
  ZEROD_UNARY_HANDLER(StoreGet)
  ZEROD_UNARY_HANDLER(ReportStep)
  ZEROD_UNARY_HANDLER(CommitCheckpoint)
  ZEROD_UNARY_HANDLER(ReportSaveFailure)
  ZEROD_UNARY_HANDLER(LeaveGeneration)
  ZEROD_UNARY_HANDLER(FinishRank)
  ZEROD_UNARY_HANDLER(FailRank)

  grpc::ServerWriteReactor<v1::RegisterWorkerResponse>* RegisterWorker(
      Context* context, const v1::RegisterWorkerRequest* request) override {
    return gate_.Stream<Coordinator::Session, v1::RegisterWorkerResponse>(context, request);
  }

 private:
  const Gate& gate_;
};

struct Services {
  Services(Coordinator& coordinator, const std::string& token) : gate(coordinator, token) {}

  Gate gate;
  ControlHandlers control{gate};
  WorkerHandlers worker{gate};
  std::unique_ptr<grpc::Server> server;
};

}  // namespace

absl::StatusOr<std::string> ServeForever(Coordinator& coordinator, const Address& listen,
                                         const std::string& token) {
  static absl::NoDestructor<Services> services(coordinator, token);
  const std::string address = absl::StrCat(listen.host, ":", listen.port);
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  // Otherwise two coordinators could share a port, and each get some of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.RegisterService(&services->control);
  builder.RegisterService(&services->worker);
  services->server = builder.BuildAndStart();
  if (services->server == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", address, ": is it in use?"));
  }
  return absl::StrCat(listen.host, ":", port);
}

}  // namespace zerod
