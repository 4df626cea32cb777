// `zerod credentials`, and what the commands say when the credentials do not fit.

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <set>
#include <string>

#include "tests/cluster/cluster_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

class AccessTest : public ClusterTest {
 protected:
  std::string Token(const std::string& role) const {
    const std::string line = ReadFile(credentials_ / role / "token").value();
    return line.substr(0, line.find('\n'));
  }

  ProcessResult JobsWith(Environment changes) const {
    changes.merge(Role("viewer"));
    return RunProcess({BuiltProgram("zerod"), "jobs"}, changes);
  }
};

TEST_F(AccessTest, CredentialsArePrivateAndNeverOverwritten) {
  const fs::perms others = fs::perms::group_all | fs::perms::others_all;
  std::set<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(credentials_)) {
    EXPECT_EQ(entry.status().permissions() & others, fs::perms::none) << entry.path();
    if (entry.is_regular_file()) files.insert(entry.path().lexically_relative(credentials_));
  }
  EXPECT_THAT(files, testing::UnorderedElementsAre(
                         "coordinator/cert.pem", "coordinator/key.pem", "coordinator/viewer.token",
                         "coordinator/operator.token", "coordinator/worker.token", "viewer/ca.pem",
                         "viewer/token", "operator/ca.pem", "operator/token", "worker/ca.pem",
                         "worker/token"));
  const std::string before = Token("operator");
  EXPECT_TRUE(Ended(Try({"credentials", credentials_}), 2, {"never overwritten"}));
  EXPECT_EQ(Token("operator"), before);

  for (const char* host : {"head:7070", "a,IP:10.0.0.1", "10.0.0.256", ""}) {
    EXPECT_TRUE(Ended(Try({"credentials", dir_ / "new", "--host", host}), 2)) << host;
    EXPECT_FALSE(fs::exists(dir_ / "new"));
  }
}

TEST_F(AccessTest, CredentialsThatDoNotFitAreNamed) {
  Do({"credentials", dir_ / "other"});
  fs::remove_all(credentials_);
  Do({"credentials", credentials_, "--host", "head.test", "--host", "192.0.2.1"});
  StartServer();
  EXPECT_TRUE(Ended(JobsWith({{"ZEROD_SERVER_NAME", "head.test"}}), 0, {"No job"}));
  EXPECT_TRUE(Ended(JobsWith({{"ZEROD_SERVER_NAME", "192.0.2.1"}}), 0));
  EXPECT_TRUE(Ended(JobsWith({{"ZEROD_SERVER_NAME", "tail.test"}}), 2, {"for other names"}));
  EXPECT_TRUE(
      Ended(JobsWith({{"ZEROD_CREDENTIALS", dir_ / "other/viewer"}}), 2, {"of another cluster"}));
  EXPECT_TRUE(Ended(JobsWith({{"ZEROD_TOKEN", "wrong"}}), 2, {"token"}));
  EXPECT_TRUE(Ended(Try({"jobs"}, "worker"), 2, {"viewer"}));
  EXPECT_TRUE(Ended(Try({"cancel", "1"}, "viewer"), 2, {"operator"}));
}

TEST_F(AccessTest, TokensAppearInNoOutputLogOrProcessList) {
  StartServer();
  Process& worker = StartWorker("a", "fake_rank", {2});
  const std::string id = Submit("out", {"--steps", "3"});
  Do({"wait", id, "--step", "1"});
  std::string seen = Do({"status", id}) + Do({"status", id, "--json"}) + Do({"workers", "--json"}) +
                     Do({"logs", id}) + Do({"logs", "--worker", "a"});
  for (Process* process : {&worker, server_.get()}) {
    for (const auto& [pid, command] : process->Group()) seen += command;
    process->SignalGroup(SIGKILL);
    seen += process->Wait().output();
  }
  for (const auto& entry : fs::recursive_directory_iterator(dir_.path())) {
    const bool secret = entry.path().native().starts_with(credentials_.native());
    if (entry.is_regular_file() && !secret) seen += ReadFile(entry.path()).value();
  }
  ASSERT_TRUE(absl::StrContains(seen, "fake_rank"));
  for (const char* role : {"viewer", "operator", "worker"}) {
    EXPECT_FALSE(absl::StrContains(seen, Token(role))) << role;
  }
}

}  // namespace
}  // namespace zerod
