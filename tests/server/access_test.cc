// A real zerod-server with TLS: who may call what.

#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "google/protobuf/descriptor.h"
#include "grpcpp/generic/generic_stub.h"
#include "rpc/access.h"
#include "rpc/rpc.h"
#include "rpc/tokens.h"
#include "storage/files.h"
#include "tests/monitoring/http_client.h"
#include "tests/server/cluster_fixture.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"
#include "worker/link/batcher_link.h"
#include "zerod/v1/control.grpc.pb.h"
#include "zerod/v1/worker.grpc.pb.h"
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

  std::unique_ptr<Client> As(const std::string& token) {
    endpoint_.token = token;
    return Client::Connect(endpoint_).value();
  }

  absl::Status ListJobs() { return Call("/zerod.v1.ControlService/ListJobs", TokenOf("viewer")); }

  const TempDir dir_;
  std::optional<Process> server_;
  Endpoint endpoint_;
};

TEST_F(AccessTest, EveryCallAllowsWhomItShouldAndNobodyElse) {
  using Names = std::set<std::string_view>;
  const Names viewing = {"GetJob",          "ListJobs",    "WatchJob",
                         "ListCheckpoints", "ListWorkers", "ReadLog"};
  const Names administering = {"DrainWorker", "AddUser", "RemoveUser", "ListUsers", "BackUp"};
  const Names only_workers = {"RegisterWorker", "RetireWorker", "ReportRankExit", "BatchHeartbeats",
                              "BatchReports"};
  Start();
  const std::unique_ptr<Client> admin = As(TokenOf("operator"));
  std::map<std::string, std::string> tokens = {
      {"owner", admin->AddUser("owner", v1::USER_ROLE_OPERATOR).value()},
      {"other", admin->AddUser("other", v1::USER_ROLE_OPERATOR).value()},
      {"boss", admin->AddUser("boss", v1::USER_ROLE_ADMINISTRATOR).value()},
      {"guest", admin->AddUser("guest", v1::USER_ROLE_VIEWER).value()},
      {"removed", admin->AddUser("removed", v1::USER_ROLE_ADMINISTRATOR).value()},
      {"0.1's viewer", TokenOf("viewer")},
      {"0.1's operator", TokenOf("operator")},
      {"0.1's worker", TokenOf("worker")},
      {"rank", DeriveToken(TokenOf("worker"), RankScope("1", 5))},
      {"rank of another job", DeriveToken(TokenOf("worker"), RankScope("2", 5))},
      {"rank of another generation", DeriveToken(TokenOf("worker"), RankScope("1", 4))},
      {"task", DeriveToken(TokenOf("worker"), TaskScope(1))},
      {"derived from an operator's", DeriveToken(TokenOf("operator"), RankScope("1", 5))},
      {"a batcher's proof", BatcherProof(TokenOf("worker"), "name", "nonce")},
      {"none", ""},
      {"misspelt", TokenOf("operatoR")},
      {"cut", TokenOf("work")},
      {"ambient", TokenOf("ambient")}};
  const Names unknown = {
      "removed", "derived from an operator's", "a batcher's proof", "none", "misspelt", "cut",
      "ambient"};
  ASSERT_EQ(admin->RemoveUser("removed"), absl::OkStatus());

  // Job 1 has ended, so that a watch does. Job 2 is being prepared, by a task that is nobody's
  // here.
  v1::RegisterWorkerRequest worker;
  worker.mutable_worker()->set_name("w");
  endpoint_.token = TokenOf("worker");
  const Connection connection = Connection::Open(endpoint_).value();
  const auto registration = connection.NewContext();
  const auto instructions =
      v1::WorkerService::Stub(connection.channel()).RegisterWorker(registration.get(), worker);
  ASSERT_TRUE(
      As(tokens["owner"])->Submit(Text("request { model: '/m' data: '/d' out_dir: '/1' }")).ok());
  ASSERT_TRUE(admin->Cancel("1").ok());
  ASSERT_TRUE(admin->Submit(Text("request { model: '/m' data: '/d' out_dir: '/2' }")).ok());
  v1::RegisterWorkerResponse told;
  while (told.tasks().empty() || told.tasks(0).prepare().job_id() != "2")
    ASSERT_TRUE(instructions->Read(&told));

  int methods = 0;
  for (const auto* service : {v1::GetJobRequest::descriptor()->file()->service(0),
                              v1::HeartbeatRequest::descriptor()->file()->service(0)}) {
    ASSERT_EQ(service->file()->service_count(), 1);
    // DeleteJob is last, so that the job is there for the others.
    std::vector<const google::protobuf::MethodDescriptor*> all(service->method_count());
    for (int i = 0; i < std::ssize(all); ++i) all[i] = service->method(i);
    std::ranges::stable_partition(all,
                                  [](const auto* method) { return method->name() != "DeleteJob"; });
    for (const auto* method : all) {
      ++methods;
      const std::string_view name = method->name();
      const google::protobuf::Descriptor* type = method->input_type();
      const bool of_task = type->FindFieldByName("task_id") != nullptr;
      Names allowed = {"0.1's worker"};
      if (service->name() == "ControlService") {
        allowed = {"boss", "0.1's operator"};
        if (!administering.contains(name)) allowed.insert("owner");
        if (viewing.contains(name) || name == "SubmitJob") allowed.insert("other");
        if (viewing.contains(name)) allowed.insert({"guest", "0.1's viewer"});
      } else if (!only_workers.contains(name) && !of_task) {
        allowed.insert("rank");
      }
      const std::unique_ptr<google::protobuf::Message> request(
          google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
      ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
          of_task ? absl::StrCat("task_id: ", told.tasks(0).id())
          : type->FindFieldByName("job_id") != nullptr ? "job_id: '1'"
          : type->FindFieldByName("rank") != nullptr   ? "rank { job_id: '1' generation: 5 }"
                                                       : "",
          request.get()));
      for (const bool is_allowed : {false, true}) {
        for (const auto& [who, token] : tokens) {
          if (allowed.contains(who) != is_allowed) continue;
          const absl::Status status = Call(absl::StrCat("/", service->full_name(), "/", name),
                                           token, request->SerializeAsString());
          const std::set<StatusCode> expected =
              is_allowed
                  ? std::set{StatusCode::kOk, StatusCode::kInvalidArgument, StatusCode::kNotFound,
                             StatusCode::kFailedPrecondition, StatusCode::kAborted}
                  : std::set{unknown.contains(who) ? StatusCode::kUnauthenticated
                                                   : StatusCode::kPermissionDenied};
          EXPECT_TRUE(expected.contains(status.code())) << name << " as " << who << ": " << status;
          EXPECT_THAT(status.ToString(), Not(HasSubstr(TokenOf(""))));
        }
      }
    }
  }
  EXPECT_GE(methods, 46);
  registration->TryCancel();
  server_->Signal(SIGKILL);
  std::string kept = server_->Wait().output();
  EXPECT_THAT(kept, testing::ContainsRegex("T[0-9:.+-]+ operator removed the user removed"));
  for (const auto& file : std::filesystem::directory_iterator(dir_ / "db"))
    kept += ReadFile(file).value();
  EXPECT_TRUE(absl::StrContains(kept, HashOfToken(tokens["owner"])));
  for (const std::string& secret : {TokenOf(""), tokens["owner"]})
    EXPECT_FALSE(absl::StrContains(kept, secret));
}

TEST_F(AccessTest, NewCertificatesAndTokensNeedNoRestartAndWrongOnesChangeNothing) {
  Start();
  const std::string page = server_->WaitForLine("https://");
  const auto page_status = [&](const char* folder) {
    return Fetch(page + "metrics", {.token = TokenOf("viewer"), .ca_file = dir_ / folder / kCaFile})
        .status;
  };
  const auto await_log = [&](std::string_view text) {
    for (const absl::Time end = absl::Now() + kProcessDeadline;
         !absl::StrContains(server_->err(), text);) {
      ASSERT_LT(absl::Now(), end) << text;
      absl::SleepFor(absl::Milliseconds(20));
    }
  };
  endpoint_.token = TokenOf("operator");
  const Connection connection = Connection::Open(endpoint_).value();
  ASSERT_TRUE(As(TokenOf("operator"))
                  ->Submit(Text("request { model: '/m' data: '/d' out_dir: '/1' }"))
                  .ok());
  const auto watching = connection.NewContext(kProcessDeadline);
  const auto watch =
      v1::ControlService::Stub(connection.channel()).WatchJob(watching.get(), Text("job_id: '1'"));
  v1::WatchJobResponse news;
  ASSERT_TRUE(watch->Read(&news));

  MakeCertificate("new");
  std::filesystem::rename(dir_ / "new/key.pem", dir_ / "cluster/key.pem");
  await_log("the credentials stay as they were");
  EXPECT_EQ(ListJobs(), absl::OkStatus());
  EXPECT_EQ(page_status("cluster"), 200);

  dir_.Write("cluster/operator.token", TokenOf("second"));
  std::filesystem::rename(dir_ / "new/cert.pem", dir_ / "cluster/cert.pem");
  await_log("reloaded the credentials");
  EXPECT_TRUE(absl::IsUnavailable(ListJobs()));
  endpoint_.credentials = dir_ / "new";
  EXPECT_EQ(page_status("new"), 200);
  EXPECT_TRUE(As(TokenOf("second"))->ListUsers().ok());
  EXPECT_TRUE(absl::IsUnauthenticated(As(TokenOf("operator"))->ListUsers().status()));
  ASSERT_TRUE(As(TokenOf("second"))->Cancel("1").ok());
  while (watch->Read(&news)) EXPECT_NE(news.status().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_TRUE(absl::IsUnauthenticated(FromGrpc(watch->Finish())));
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
