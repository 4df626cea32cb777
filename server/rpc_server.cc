// gRPC's methods. Each says who may call it, has the coordinator run its handler, and passes the
// answer on.

#include "server/rpc_server.h"

#include <netdb.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "grpc/credentials.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rpc/rpc.h"
#include "server/handlers.h"
#include "server/strand.h"
#include "storage/descriptor.h"
#include "zerod/v1/control.grpc.pb.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

// Writes a stream's messages one at a time, so a slow reader holds up nothing but itself.
template <typename Response>
class StreamReactor final : public grpc::ServerWriteReactor<Response> {
 public:
  template <typename Open>
  StreamReactor(Strand& strand, const Open& open) : strand_(strand) {
    strand_.Run([this, open] {
      stream_ = open();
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
    if (stream_.close) stream_.close();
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
    stream_.next(std::move(write));
  }

  Strand& strand_;
  Stream<Response> stream_;
  Response message_;
};

// Takes each message of a stream for a call, one at a time.
template <typename Request, typename Response>
class CallsReactor final : public grpc::ServerBidiReactor<Request, Response> {
 public:
  using Call = std::function<void(const Request&, Reply<Response>)>;

  explicit CallsReactor(Call call) : call_(std::move(call)) { this->StartRead(&request_); }

  void OnReadDone(bool ok) override {
    if (!ok) return this->Finish(grpc::Status::OK);
    call_(request_, [this](absl::StatusOr<Response> answer) {
      if (!answer.ok()) return this->Finish(ToGrpc(answer.status()));
      response_ = *std::move(answer);
      this->StartWrite(&response_);
    });
  }

  void OnWriteDone(bool ok) override {
    ok ? this->StartRead(&request_) : this->Finish(grpc::Status::CANCELLED);
  }
  void OnDone() override { delete this; }

 private:
  const Call call_;
  Request request_;
  Response response_;
};

// The three shapes of call. No method reaches the coordinator but through one of them.
class Gate {
 public:
  Gate(Coordinator& coordinator, const LiveAccess& access)
      : coordinator_(coordinator), access_(access) {}

  template <typename Request, typename Response, typename Handler>
  Unary* Call(Context* context, Need need, const Request* request, Response* response,
              Handler* handler) const {
    Unary* reactor = context->DefaultReactor();
    strand_.Run([=, this, visit = Visit{Identify(*context), need}] {
      coordinator_.Call(handler, *request, ReplyTo(reactor, response), visit);
    });
    return reactor;
  }

  template <typename Response, typename Request, typename Handler>
  grpc::ServerWriteReactor<Response>* Open(Context* context, Need need, const Request* request,
                                           Handler* handler) const {
    const auto caller = [&access = access_, header = std::string(Authorization(*context))] {
      return access.current()->Identify(header);
    };
    return new StreamReactor<Response>(strand_, [=, this, visit = Visit{caller(), need, caller}] {
      return coordinator_.Open(handler, *request, visit);
    });
  }

  template <typename Request, typename Response, typename Handler>
  grpc::ServerBidiReactor<Request, Response>* Calls(Context* context, Need need,
                                                    Handler* handler) const {
    return new CallsReactor<Request, Response>(
        [=, this](const Request& request, Reply<Response> reply) {
          // The request lasts until the reply, and the stream perhaps no longer.
          strand_.Run([this, handler, &request, reply = std::move(reply),
                       visit = Visit{Identify(*context), need}]() mutable {
            coordinator_.Call(handler, request, std::move(reply), visit);
          });
        });
  }

 private:
  static std::string_view Authorization(const Context& context) {
    const auto header = context.client_metadata().find(kAuthorizationHeader);
    if (header == context.client_metadata().end()) return "";
    return {header->second.data(), header->second.size()};
  }
  Principal Identify(const Context& context) const {
    return access_.current()->Identify(Authorization(context));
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
  const LiveAccess& access_;
  mutable Strand strand_;
};

#define ZEROD_UNARY_METHOD(Name, need)                                                          \
  Unary* Name(Context* context, const v1::Name##Request* request, v1::Name##Response* response) \
      override {                                                                                \
    return gate_.Call(context, Need::need, request, response, handlers::Name);                  \
  }

#define ZEROD_STREAM_METHOD(Name, need)                                                           \
  grpc::ServerWriteReactor<v1::Name##Response>* Name(Context* context,                            \
                                                     const v1::Name##Request* request) override { \
    return gate_.Open<v1::Name##Response>(context, Need::need, request, handlers::Name);          \
  }

#define ZEROD_CALLS_METHOD(Name, need)                                                   \
  grpc::ServerBidiReactor<v1::Name##Request, v1::Name##Response>* Name(Context* context) \
      override {                                                                         \
    return gate_.Calls<v1::Name##Request, v1::Name##Response>(context, Need::need,       \
                                                              handlers::Name);           \
  }

class ControlMethods final : public v1::ControlService::CallbackService {
 public:
  explicit ControlMethods(const Gate& gate) : gate_(gate) {}

  ZEROD_UNARY_METHOD(GetJob, kViewer)
  ZEROD_UNARY_METHOD(ListJobs, kViewer)
  ZEROD_UNARY_METHOD(ListCheckpoints, kViewer)
  ZEROD_UNARY_METHOD(ListWorkers, kViewer)
  ZEROD_STREAM_METHOD(WatchJob, kViewer)
  ZEROD_STREAM_METHOD(ReadLog, kViewer)

  ZEROD_UNARY_METHOD(SubmitJob, kOperator)

  ZEROD_UNARY_METHOD(SaveJob, kOwner)
  ZEROD_UNARY_METHOD(ResizeJob, kOwner)
  ZEROD_UNARY_METHOD(PauseJob, kOwner)
  ZEROD_UNARY_METHOD(ResumeJob, kOwner)
  ZEROD_UNARY_METHOD(CancelJob, kOwner)
  ZEROD_UNARY_METHOD(SetLearningRate, kOwner)
  ZEROD_UNARY_METHOD(DeleteJob, kOwner)
  ZEROD_UNARY_METHOD(DeleteCheckpoint, kOwner)
  ZEROD_UNARY_METHOD(ExportCheckpoint, kOwner)
  ZEROD_UNARY_METHOD(ListFiles, kOwner)
  ZEROD_STREAM_METHOD(ReadFile, kOwner)
  ZEROD_STREAM_METHOD(GetParameter, kOwner)

  ZEROD_UNARY_METHOD(DrainWorker, kAdministrator)
  ZEROD_UNARY_METHOD(AddUser, kAdministrator)
  ZEROD_UNARY_METHOD(RemoveUser, kAdministrator)
  ZEROD_UNARY_METHOD(ListUsers, kAdministrator)
  ZEROD_STREAM_METHOD(BackUp, kAdministrator)

 private:
  const Gate& gate_;
};

class WorkerMethods final : public v1::WorkerService::CallbackService {
 public:
  explicit WorkerMethods(const Gate& gate) : gate_(gate) {}

  ZEROD_STREAM_METHOD(RegisterWorker, kWorker)
  ZEROD_UNARY_METHOD(RetireWorker, kWorker)
  ZEROD_UNARY_METHOD(ReportRankExit, kWorker)
  ZEROD_CALLS_METHOD(BatchHeartbeats, kWorker)
  ZEROD_CALLS_METHOD(BatchReports, kWorker)

  ZEROD_UNARY_METHOD(Heartbeat, kChild)
  ZEROD_UNARY_METHOD(JoinGeneration, kChild)
  ZEROD_UNARY_METHOD(StoreSet, kChild)
  ZEROD_UNARY_METHOD(StoreGet, kChild)
  ZEROD_UNARY_METHOD(BeginTraining, kChild)
  ZEROD_UNARY_METHOD(ReportStep, kChild)
  ZEROD_UNARY_METHOD(ReportEvaluation, kChild)
  ZEROD_UNARY_METHOD(CommitCheckpoint, kChild)
  ZEROD_UNARY_METHOD(ReportSaveFailure, kChild)
  ZEROD_UNARY_METHOD(ReportReplica, kChild)
  ZEROD_UNARY_METHOD(ListNeededCheckpoints, kChild)
  ZEROD_UNARY_METHOD(ReadSteps, kChild)
  ZEROD_UNARY_METHOD(LeaveGeneration, kChild)
  ZEROD_UNARY_METHOD(FinishRank, kChild)
  ZEROD_UNARY_METHOD(FailRank, kChild)
  ZEROD_UNARY_METHOD(RelayChunk, kChild)
  ZEROD_UNARY_METHOD(FinishTask, kChild)

 private:
  const Gate& gate_;
};

struct Services {
  Services(Coordinator& coordinator, const LiveAccess& access) : gate(coordinator, access) {}

  Gate gate;
  ControlMethods control{gate};
  WorkerMethods worker{gate};
  std::shared_ptr<grpc::ServerCredentials> credentials;
  std::unique_ptr<grpc::Server> server;
};

// Each new connection gets the certificate that is in force. gRPC's own watcher of files would also
// take up a key that is not the certificate's.
class LiveTls final : public grpc::ServerCredentials {
 public:
  explicit LiveTls(const LiveAccess& access)
      : ServerCredentials(grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE, Fetch, this))),
        access_(access) {}

 private:
  // gRPC calls it under a lock.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* data, grpc_ssl_server_certificate_config** config) {
    LiveTls& self = *static_cast<LiveTls*>(data);
    const std::shared_ptr<const Access> now = self.access_.current();
    if (std::exchange(self.given_, now) == now) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair{now->key().c_str(), now->certificate().c_str()};
    *config = grpc_ssl_server_certificate_config_create(nullptr, &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const LiveAccess& access_;
  std::shared_ptr<const Access> given_;
};

// gRPC only logs the cause, so this tries the same once more.
std::string WhyNotListening(const Address& listen) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(listen.host, "["), "]"));
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(listen.port).c_str(), &wanted, &found);
  if (error != 0) return error == EAI_SYSTEM ? std::strerror(errno) : gai_strerror(error);
  const absl::Cleanup release = [found] { freeaddrinfo(found); };
  const Descriptor probe(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (probe.valid() && bind(probe.get(), found->ai_addr, found->ai_addrlen) != 0) {
    return std::strerror(errno);
  }
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return absl::StrCat(probe.valid() ? "the address is free, but there may be" : "there are",
                      " too few file descriptors (ulimit -n is ", files.rlim_cur, ")");
}

}  // namespace

absl::StatusOr<RpcServer> ServeRpcs(Coordinator& coordinator, const Address& listen,
                                    const LiveAccess& access) {
  // Only reflection takes a thread for a call, and it needs no token.
  constexpr int kReflectionThreads = 4;
  static absl::NoDestructor<Services> services(coordinator, access);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const std::string address = absl::StrCat(listen.host, ":", listen.port);
  int port = 0;
  grpc::ServerBuilder builder;
  services->credentials = access.current()->tls() ? std::make_shared<LiveTls>(access)
                                                  : grpc::InsecureServerCredentials();
  builder.AddListeningPort(address, services->credentials, &port);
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
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address, ": ", WhyNotListening(listen)));
  }
  for (const char* name :
       {v1::ControlService::service_full_name(), v1::WorkerService::service_full_name()}) {
    services->server->GetHealthCheckService()->SetServingStatus(name, true);
  }
  return RpcServer{absl::StrCat(listen.host, ":", port), [] { services->server->Shutdown(); }};
}

}  // namespace zerod
