// The page's data and the metrics over real HTTP. served_test.cc has the real coordinator.

#include "server/monitor/monitor.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <sys/socket.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <random>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/monitor/curves.h"
#include "server/monitor/metrics.h"
#include "storage/descriptor.h"
#include "storage/files.h"
#include "tests/monitoring/http_client.h"
#include "tests/server/monitor/made_up_cluster.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using testing::HasSubstr;
using testing::Not;

class MonitorTest : public testing::Test {
 protected:
  HttpReply Get(const std::string& path, const std::string& method = "GET") const {
    return Fetch(absl::StrCat("http://127.0.0.1:", server_->port(), path), {.method = method});
  }

  MadeUpCluster cluster_;
  const std::unique_ptr<HttpServer> server_ =
      HttpServer::Start({.host = "127.0.0.1"},
                        MonitorHandler(cluster_, [](std::string_view) { return absl::OkStatus(); }))
          .value();
};

TEST_F(MonitorTest, AMillionStepsAreThinnedWithoutBeingRead) {
  cluster_.last_step = 1'000'003;
  cluster_.AddJob();
  const nlohmann::json curves = Get("/api/curves?id=1").json();
  EXPECT_LE(cluster_.steps_read, kMostCurvePoints * kMostStepsInAPoint + 1);
  EXPECT_EQ(curves["stride"], 2048);
  EXPECT_EQ(curves["loss"].size(), 489);
  EXPECT_EQ(curves["loss"].front().dump(), "[2048,2044.5,2041.0,2048.0]");
  EXPECT_EQ(curves["loss"].back()[0], 1'000'003);
  EXPECT_EQ(curves["tokens_per_second"].back()[1], 200);

  const nlohmann::json zoomed = Get("/api/curves?id=1&from=777000&to=777001").json();
  EXPECT_EQ(zoomed["loss"].dump(),
            "[[777000,777000.0,777000.0,777000.0],[777001,777001.0,777001.0,777001.0]]");
}

TEST_F(MonitorTest, AnyRangeGivesFewPointsFromItsStartToItsEnd) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 60; ++round) {
    const auto draw = [&] { return static_cast<int64_t>(1 + random() % (2 << round % 20)); };
    cluster_.first_step = draw();
    cluster_.last_step = cluster_.first_step + draw();
    const int64_t from = draw();
    const int64_t to = std::min(from + draw(), cluster_.last_step);
    const int64_t first = std::max(from, cluster_.first_step);
    SCOPED_TRACE(absl::StrCat(first, " to ", to));
    const Curves curves = ReadCurves(cluster_, "1", from, to).value();
    ASSERT_EQ(curves.points.empty(), first > to);
    if (first > to) continue;
    EXPECT_LE(std::ssize(curves.points), kMostCurvePoints);
    EXPECT_TRUE(curves.stride == 1 || std::ssize(curves.points) > kMostCurvePoints / 2);
    EXPECT_EQ(curves.points.back().step, to);
    int64_t before = first - 1;
    for (const CurvePoint& point : curves.points) {
      ASSERT_EQ(point.step, std::min(to, (before / curves.stride + 1) * curves.stride));
      ASSERT_EQ(point.loss.low, std::max(before, point.step - kMostStepsInAPoint) + 1);
      ASSERT_EQ(point.loss.high, point.step);
      before = point.step;
    }
  }
}

TEST_F(MonitorTest, AStepWithNoFiniteLossLeavesAGap) {
  cluster_.alter = [](int64_t step, v1::StepDecision& decision) {
    if (step == 1) decision.set_action(v1::STEP_ACTION_SKIP_NO_TARGETS);
    if (step == 2) decision.set_loss(HUGE_VAL);
  };
  cluster_.AddJob();
  EXPECT_EQ(Get("/api/curves?id=1").json()["loss"].dump(),
            "[[1,null,null,null],[2,null,null,null],[3,3.0,3.0,3.0]]");
}

TEST_F(MonitorTest, CurvesEndWhereAJobRolledBackTo) {
  cluster_.last_step = 100;
  cluster_.AddJob();
  cluster_.last_step = 40;
  EXPECT_EQ(Get("/api/curves?id=1").json()["loss"].size(), 40);
}

TEST_F(MonitorTest, NamesAndMessagesStayText) {
  const std::string name = "<b>a\"} 1\nb\\é\xff";
  v1::Job& job = cluster_.AddJob();
  job.set_name(name);
  job.mutable_status()->set_events(1);
  cluster_.events.emplace_back().set_message(name);
  cluster_.pool.add_workers()->mutable_id()->set_name(name);

  const std::string shown = "<b>a\"} 1\nb\\é\uFFFD";
  EXPECT_EQ(Get("/api/cluster").json()["jobs"][0]["name"], shown);
  EXPECT_EQ(Get("/api/events?id=1").json()[0]["message"], shown);
  EXPECT_EQ(Get("/api/workers").json()[0]["worker"], shown);
  EXPECT_THAT(Get("/api/job?id=1").headers, HasSubstr("Content-Type: application/json"));
  EXPECT_THAT(Get("/api/job?id=%3Cb%3E").headers, HasSubstr("Content-Type: text/plain"));
  const std::string label = R"("<b>a\"} 1\nb\\é%ff")";
  const std::string metrics = Get("/metrics").body;
  EXPECT_THAT(metrics, HasSubstr("\nzerod_job_info{job_id=\"1\",name=" + label + "} 1\n"));
  EXPECT_THAT(metrics, HasSubstr("\nzerod_worker_info{worker=" + label + ","));
}

TEST_F(MonitorTest, MetricsGiveExactValuesAndLeaveOutWhatIsUnknown) {
  cluster_.last_step = 123'456'789;
  v1::Progress& progress = *cluster_.AddJob().mutable_status()->mutable_progress();
  progress.set_loss(std::nan(""));
  progress.set_grad_norm(HUGE_VAL);
  progress.set_lr(1.25e-7);
  v1::Worker& worker = *cluster_.pool.add_workers();
  worker.mutable_id()->set_name("w");
  worker.set_job_id("1");
  worker.mutable_rank()->mutable_usage()->set_wait_seconds(0.25);
  cluster_.pool.add_workers()->mutable_id()->set_name("idle");
  const std::string body = Get("/metrics").body;
  const std::vector<std::string> lines = absl::StrSplit(body, '\n');
  EXPECT_THAT(lines, testing::IsSupersetOf({
                         R"(zerod_job_step{job_id="1"} 123456789)",
                         R"(zerod_job_loss{job_id="1"} NaN)",
                         R"(zerod_job_grad_norm{job_id="1"} +Inf)",
                         R"(zerod_job_learning_rate{job_id="1"} 1.25e-07)",
                         R"(zerod_job_state{job_id="1",state="running"} 1)",
                         R"(zerod_jobs{state="queued"} 0)",
                         R"(zerod_workers{state="free"} 1)",
                         R"(zerod_worker_wait_seconds{worker="w",job_id="1"} 0.25)",
                         "# TYPE zerod_job_recoveries_total counter",
                     }));
  EXPECT_THAT(body, Not(HasSubstr("zerod_job_eval_loss")));
  EXPECT_THAT(body, Not(HasSubstr("zerod_worker_wait_seconds{worker=\"idle\"")));
}

TEST_F(MonitorTest, MetricsHaveEveryActiveJobAndOnlyTheNewestEnded) {
  for (int i = 0; i < 150; ++i) cluster_.AddJob(v1::JOB_STATE_QUEUED);
  for (int i = 0; i < 500; ++i) cluster_.AddJob(v1::JOB_STATE_SUCCEEDED);
  cluster_.AddJob();
  const std::string body = Get("/metrics").body;
  const std::vector<std::string> parts = absl::StrSplit(body, "\nzerod_job_info{");
  EXPECT_EQ(parts.size() - 1, 150 + kNewestJobsInMetrics);
  EXPECT_THAT(body, HasSubstr("zerod_jobs{state=\"queued\"} 150\n"));
  EXPECT_THAT(body, HasSubstr("zerod_jobs{state=\"running\"} 1\n"));
}

TEST_F(MonitorTest, ASearchFindsEachWordAnywhereAndAnOldJobByItsId) {
  for (int i = 0; i < 1100; ++i) cluster_.AddJob(v1::JOB_STATE_SUCCEEDED);
  v1::Job& job = cluster_.jobs[200];
  job.set_name("Llama chat");
  job.mutable_status()->set_owner("ann");
  const auto found = [&](const std::string& words) {
    const nlohmann::json jobs =
        nlohmann::json::parse(Get("/api/cluster?search=" + words).body)["jobs"];
    return jobs.empty() ? "" : absl::StrCat(jobs[0]["id"].get<std::string>(), " of ", jobs.size());
  };
  EXPECT_EQ(found("ann+llama+succ"), "201 of 1");
  EXPECT_EQ(found("ann+failed"), "");
  EXPECT_EQ(found("7"), "7 of 100");
}

TEST_F(MonitorTest, AJobsSetupAndTheEndOfItsLogAreServed) {
  v1::JobRequest& request = *cluster_.AddJob().mutable_request();
  request.set_data("/chats.jsonl");
  request.set_config_json("{}");
  const nlohmann::json setup = nlohmann::json::parse(Get("/api/setup?id=1").body);
  EXPECT_EQ(setup["facts"][0], nlohmann::json::array({"Data", "/chats.jsonl"}));
  EXPECT_EQ(setup["config"], "{}");
  EXPECT_EQ(Get("/api/log?id=1&rank=3").body, "\"rank 3 of job 1 from -65536\"");
}

TEST_F(MonitorTest, WrongRequestsGetTheirStatus) {
  cluster_.AddJob();
  for (const auto& [path, status] : std::map<std::string, int>{
           {"/api/job?id=2", 404},
           {"/api/job", 400},
           {"/api/curves?id=1&from=-1", 400},
           {"/api/curves?id=1&to=many", 400},
           {"/api/curves?id=1&from=9223372036854775807&to=9223372036854775807", 200},
           {"/api/events?id=1&after=9223372036854775807", 200},
           {"/../CMakeLists.txt", 404}}) {
    EXPECT_EQ(Get(path).status, status) << path;
  }
  for (const char* method : {"POST", "PUT", "DELETE"}) {
    EXPECT_EQ(Get("/api/job?id=1", method).status, 405) << method;
  }
}

TEST_F(MonitorTest, ThePageIsServedAsItIsInTheTreeUnderAStrictPolicy) {
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(SourcePath("server/monitor/page"))) {
    const HttpReply reply = Get("/" + entry.path().filename().string());
    EXPECT_EQ(reply.body, ReadFile(entry.path()).value()) << entry.path();
    EXPECT_THAT(reply.headers, HasSubstr("Content-Security-Policy: default-src 'none';"));
    EXPECT_THAT(reply.headers, HasSubstr("X-Content-Type-Options: nosniff"));
    EXPECT_THAT(reply.headers, Not(HasSubstr("unsafe")));
    ++files;
  }
  EXPECT_GT(files, 3);
}

TEST_F(MonitorTest, ConnectionsThatSendNothingOrHalfARequestKeepNobodyWaiting) {
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(server_->port()),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  constexpr std::string_view kHalf = "GET /metrics HTTP/1.1\r\n";
  std::vector<Descriptor> idle;
  for (int i = 0; i < 100; ++i) {
    const int peer = idle.emplace_back(socket(AF_INET, SOCK_STREAM, 0)).get();
    ASSERT_EQ(connect(peer, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    if (i % 2 == 0) ASSERT_GT(write(peer, kHalf.data(), kHalf.size()), 0);
  }
  EXPECT_EQ(Get("/metrics").status, 200);
  // None had to time out for that.
  ASSERT_EQ(write(idle[0].get(), "\r\n", 2), 2);
  std::string start(12, '\0');
  ASSERT_GT(recv(idle[0].get(), start.data(), start.size(), MSG_WAITALL), 0);
  EXPECT_EQ(start, "HTTP/1.1 200");
}

TEST_F(MonitorTest, APortThatIsTakenIsAnError) {
  EXPECT_TRUE(FailsWith(HttpServer::Start({"127.0.0.1", server_->port()}, nullptr).status(),
                        "Address already in use", absl::StatusCode::kUnavailable));
}

}  // namespace
}  // namespace zerod
