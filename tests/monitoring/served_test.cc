// The page, the metrics and the event files, as `zerod serve` and `zerod train` give them.

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "tests/client/train_fixture.h"
#include "tests/monitoring/http_client.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using testing::HasSubstr;
using testing::Not;

std::string TokenIn(const std::filesystem::path& file) {
  return std::string(absl::StripAsciiWhitespace(ReadFile(file).value()));
}

TEST(ServedTest, OverTlsOnlyAViewerOrAnOperatorSeesAnything) {
  const TempDir dir;
  ASSERT_TRUE(Ended(
      RunProcess({BuiltProgram("zerod"), "credentials", dir / "keys", "--host", "127.0.0.1"}), 0));
  Process server({BuiltProgram("zerod"), "serve", "--state", dir / "db", "--listen", "127.0.0.1:0",
                  "--credentials", dir / "keys/coordinator"});
  const std::string url = server.WaitForLine("https://127.0.0.1:");
  const std::string ca = dir / "keys/viewer/ca.pem";
  const std::string viewer = TokenIn(dir / "keys/viewer/token");
  const std::map<std::string, int> statuses = {{viewer, 200},
                                               {TokenIn(dir / "keys/operator/token"), 200},
                                               {TokenIn(dir / "keys/worker/token"), 403},
                                               {viewer + "0", 401},
                                               {"", 401}};
  for (const auto& [token, status] : statuses) {
    const HttpCall call{.token = token, .ca_file = ca};
    for (const char* path : {"", "metrics", "api/cluster", "api/workers"}) {
      EXPECT_EQ(Fetch(url + path, call).status, status) << path;
    }
    for (const char* path : {"api/job?id=1", "api/curves?id=1", "api/events?id=1"}) {
      EXPECT_EQ(Fetch(url + path, call).status, status == 200 ? 404 : status) << path;
    }
  }
  EXPECT_EQ(Fetch(url + "metrics?token=" + viewer, {.ca_file = ca}).status, 401);
  EXPECT_EQ(Fetch(absl::StrReplaceAll(url, {{"https", "http"}}), {.token = viewer}).status, 0);

  server.Signal(SIGTERM);
  EXPECT_THAT(server.Wait().output(), Not(HasSubstr(viewer)));
}

TEST(ServedTest, BeyondLoopbackWithoutTlsIsRefused) {
  const TempDir dir;
  EXPECT_TRUE(
      Ended(RunProcess({BuiltProgram("zerod-server"), "--state", dir / "db", "--http", "0.0.0.0:0"},
                       {{"ZEROD_TOKEN", "secret"}}),
            2, {"--http", "TLS"}));
}

TEST_F(TrainTest, ThePageKeepsItsAddressAndItsTokenIsOnlyAViewers) {
  const std::unique_ptr<Process> train = StartHeld();
  const std::string token = TokenIn(out_ / "state/viewer.token");
  const std::string sign_in = Read("state/page.html");
  const size_t start = sign_in.find("http://127.0.0.1:");
  const std::string url = sign_in.substr(start, sign_in.find("#token=" + token) - start);
  for (const char* name : {"state/viewer.token", "state/page.html"}) {
    EXPECT_EQ(std::filesystem::status(out_ / name).permissions(),
              std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
  }
  EXPECT_EQ(Fetch(url + "metrics").status, 401);
  EXPECT_THAT(Fetch(url + "metrics", {token}).body, HasSubstr("zerod_job_step{job_id=\"1\"} 2\n"));
  Environment as_viewer = Access();
  as_viewer["ZEROD_TOKEN"] = token;
  EXPECT_NE(RunProcess({BuiltProgram("zerod"), "save", "1"}, as_viewer).exit_code, 0);
  EXPECT_EQ(RunProcess({BuiltProgram("zerod"), "status", "1"}, as_viewer).exit_code, 0);
  for (const auto& [pid, command] : train->Group()) EXPECT_THAT(command, Not(HasSubstr(token)));

  const pid_t server = Find(*train, "zerod-server");
  kill(server, SIGKILL);
  HttpReply curves;
  for (const absl::Time end = absl::Now() + kProcessDeadline; curves.status == 0;) {
    ASSERT_LT(absl::Now(), end);
    absl::SleepFor(absl::Milliseconds(20));
    if (!train->Group().contains(server)) curves = Fetch(url + "api/curves?id=1", {token});
  }
  ASSERT_EQ(curves.json()["loss"].size(), 2);
  EXPECT_DOUBLE_EQ(curves.json()["loss"][1][1].get<double>(), 1.0 / 6);

  Release();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Completed(run, 5, {url, "state/page.html"}));
  EXPECT_THAT(run.output(), Not(HasSubstr(token)));
  for (const auto& [name, content] : Snapshot())
    EXPECT_THAT(content, Not(HasSubstr(token))) << name;
}

TEST_F(TrainTest, TheRealRankWritesTensorBoardsEventsOrSaysWhyItCannot) {
  Flags flags = {"--rank-program", BuiltProgram("zerod-rank"), "--steps", "3",
                 "--set",          "tensorboard.enabled=true"};
  const TrainRun run = Train(flags);
  ASSERT_TRUE(Ended(run, 0));
  const std::vector<std::filesystem::path> files(
      std::filesystem::directory_iterator(out_ / "tensorboard/DeepSpeedJobName"), {});
  ASSERT_EQ(files.size(), 1);
  for (const double loss : run.Column(&StepMetrics::loss)) {
    const auto value = static_cast<float>(loss);
    EXPECT_THAT(Read(files[0]),
                HasSubstr(absl::StrCat("train_loss\x15", AsBytes(std::span(&value, 1)))));
  }

  flags.insert(flags.end(), {"--set", "tensorboard.output_path=" + defaults_.at("--data")});
  EXPECT_TRUE(
      Ended(RunTrain(dir_ / "other", With(flags)), 2, {"tensorboard.output_path", "data.txt"}));
}

}  // namespace
}  // namespace zerod
