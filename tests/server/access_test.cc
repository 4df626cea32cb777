// A real zerod-server with TLS: who may call what.

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "grpcpp/generic/generic_stub.h"
#include "rpc/access.h"
#include "rpc/rpc.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"
#include "zerod/v1/control.pb.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using testing::Not;

std::string TokenOf(const std::string& role) { return "0123456789abcdef-" + role; }

class AccessTest : public testing::Test {
 protected:
  AccessTest() {
    MakeCertificate("cluster");
    for (const std::string role : {"viewer", "operator", "worker"}) {
      dir_.Write("cluster/" + role + ".token", "# A comment.\n" + TokenOf(role) + "\n");
    }
  }

  // It has signed itself, so it is its own CA.
  void MakeCertificate(const std::string& folder) const {
    const std::filesystem::path path = dir_ / folder;
    std::filesystem::create_directory(path);
    const ProcessResult made = RunProcess({ZEROD_OPENSSL, "req", "-x509", "-newkey", "ec",
                                           "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj",
                                           "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1",
                                           "-keyout", path / "key.pem", "-out", path / "cert.pem"});
    ASSERT_EQ(made.exit_code, 0) << made.err;
    std::filesystem::copy(path / "cert.pem", path / kCaFile);
  }

  std::vector<std::string> Command(std::vector<std::string> flags) const {
    flags.insert(flags.begin(), {BuiltProgram("zerod-server"), "--state", dir_ / "db"});
    return flags;
  }

  void Start() {
    server_.emplace(Command({"--credentials", dir_ / "cluster"}),
                    Environment{{kTokenVariable, TokenOf("ambient")}});
    endpoint_ = {.address = server_->WaitForLine("127.0.0.1:"), .credentials = dir_ / "cluster"};
  }

  // Any shape of call, with one request. An empty `token` sends none.
  absl::Status Call(const std::string& method, const std::string& token,
                    const std::string& request = "", std::string* response = nullptr) {
    endpoint_.token = token;
    const Connection connection = Connection::Open(endpoint_).value();
    const auto context = token.empty() ? std::make_unique<grpc::ClientContext>()
                                       : connection.NewContext(kProcessDeadline);
    grpc::CompletionQueue queue;
    const auto wait = [&queue] {
      void* tag = nullptr;
      bool ok = false;
      return queue.Next(&tag, &ok) && ok;
    };
    const auto call =
        grpc::GenericStub(connection.channel()).PrepareCall(context.get(), method, &queue);
    call->StartCall(&queue);
    if (wait()) {
      const grpc::Slice bytes(request);
      call->WriteLast(grpc::ByteBuffer(&bytes, 1), {}, &queue);
      wait();
      grpc::ByteBuffer answer;
      call->Read(&answer, &queue);
      grpc::Slice flat;
      if (wait() && response != nullptr && answer.DumpToSingleSlice(&flat).ok()) {
        response->assign(flat.begin(), flat.end());
      }
    }
    grpc::Status status;
    call->Finish(&status, &queue);
    wait();
    return FromGrpc(status);
  }

  absl::Status ListJobs() { return Call("/zerod.v1.ControlService/ListJobs", TokenOf("viewer")); }

  const TempDir dir_;
  std::optional<Process> server_;
  Endpoint endpoint_;
};

TEST_F(AccessTest, EveryCallAllowsItsRolesAndNoOtherToken) {
  const std::set<std::string_view> for_viewers = {"GetJob",          "ListJobs",    "WatchJob",
                                                  "ListCheckpoints", "ListWorkers", "ReadLog"};
  Start();
  int methods = 0;
  for (const auto* service : {v1::GetJobRequest::descriptor()->file()->service(0),
                              v1::HeartbeatRequest::descriptor()->file()->service(0)}) {
    ASSERT_EQ(service->file()->service_count(), 1);
    const bool control = service->name() == "ControlService";
    for (int i = 0; i < service->method_count(); ++i, ++methods) {
      const std::string_view name = service->method(i)->name();
      const std::string method = absl::StrCat("/", service->full_name(), "/", name);
      for (const auto& [role, allowed] :
           std::map<std::string, bool>{{"viewer", control && for_viewers.contains(name)},
                                       {"operator", control},
                                       {"worker", !control}}) {
        // The request is empty, so a call that is let in is mostly refused for that.
        const std::set<StatusCode> let_in = {StatusCode::kOk, StatusCode::kInvalidArgument,
                                             StatusCode::kNotFound};
        const absl::Status status = Call(method, TokenOf(role));
        EXPECT_TRUE(allowed ? let_in.contains(status.code()) : absl::IsPermissionDenied(status))
            << method << " as " << role << ": " << status;
        EXPECT_THAT(status.ToString(), Not(HasSubstr(TokenOf(""))));
      }
      for (const std::string& token :
           {std::string(), TokenOf("operatoR"), TokenOf("work"), TokenOf("ambient")}) {
        EXPECT_TRUE(absl::IsUnauthenticated(Call(method, token))) << method << " with " << token;
      }
    }
  }
  EXPECT_GE(methods, 35);
  server_->Signal(SIGKILL);
  EXPECT_THAT(server_->Wait().output(), Not(HasSubstr(TokenOf(""))));
}

TEST_F(AccessTest, HealthAndReflectionNeedNoToken) {
  Start();
  std::string answer;
  EXPECT_EQ(Call("/grpc.health.v1.Health/Check", "", "", &answer), absl::OkStatus());
  EXPECT_EQ(answer, "\x08\x01");  // status: SERVING
  const std::string list_services = "\x3a\x01*";
  EXPECT_EQ(
      Call("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "", list_services, &answer),
      absl::OkStatus());
  EXPECT_THAT(answer, HasSubstr("zerod.v1.ControlService"));
}

TEST_F(AccessTest, AMessageOverTheLimitIsRefusedAndTheServerGoesOn) {
  Start();
  v1::SubmitJobRequest request;
  request.set_name(std::string(kMaxRequestBytes, 'x'));
  EXPECT_TRUE(FailsWith(
      Call("/zerod.v1.ControlService/SubmitJob", TokenOf("operator"), request.SerializeAsString()),
      "4194304", StatusCode::kResourceExhausted));
  EXPECT_EQ(ListJobs(), absl::OkStatus());
}

TEST_F(AccessTest, AClientTalksOnlyToTheServerThatItsCaHasSigned) {
  Start();
  EXPECT_EQ(ListJobs(), absl::OkStatus());
  endpoint_.server_name = "another.invalid";
  EXPECT_TRUE(absl::IsUnavailable(ListJobs()));
  endpoint_.server_name = "";
  MakeCertificate("other");
  endpoint_.credentials = dir_ / "other";
  EXPECT_TRUE(absl::IsUnavailable(ListJobs()));
  endpoint_.credentials = "";
  EXPECT_TRUE(absl::IsUnavailable(ListJobs()));
}

// Neither side gets as far as a socket.
TEST_F(AccessTest, NoTokenLeavesLoopbackUnencryptedUnlessThatIsAskedFor) {
  EXPECT_TRUE(
      FailsWith(Connection::Open({"coordinator.invalid:1", "t"}).status(), kInsecureVariable));
  const ProcessResult refused =
      RunProcess(Command({"--listen", "0.0.0.0:0"}), {{kTokenVariable, "t"}});
  EXPECT_EQ(refused.exit_code, 2);
  EXPECT_THAT(refused.err, HasSubstr("--insecure"));
  EXPECT_FALSE(std::filesystem::exists(dir_ / "db"));
  for (const bool insecure : {false, true}) {
    const Access access = Access::Load(dir_ / "cluster", insecure).value();
    EXPECT_EQ(access.tls(), !insecure);
    EXPECT_TRUE(access.ListenAddress("0.0.0.0:0").ok());
  }
}

TEST_F(AccessTest, WrongCredentialsAreNamedButNotShown) {
  const auto load = [&] { return Access::Load(dir_ / "cluster", /*insecure=*/false).status(); };
  MakeCertificate("other");
  std::filesystem::rename(dir_ / "other/key.pem", dir_ / "cluster/key.pem");
  EXPECT_TRUE(FailsWith(load(), "key.pem is not the key of"));
  dir_.Write("cluster/cert.pem", "");
  EXPECT_TRUE(FailsWith(load(), "cert.pem holds no certificate"));
  dir_.Write("cluster/worker.token", TokenOf("viewer"));
  EXPECT_TRUE(FailsWith(load(), "worker.token, line 1: that token has the role viewer too"));
  dir_.Write("cluster/worker.token", "\nhush\n");
  EXPECT_TRUE(FailsWith(load(), "line 2: a token is at least 16"));
  EXPECT_THAT(load().ToString(), Not(HasSubstr("hush")));
  dir_.Write("cluster/worker.token", "");
  EXPECT_TRUE(FailsWith(load(), "holds no token"));
}

}  // namespace
}  // namespace zerod
