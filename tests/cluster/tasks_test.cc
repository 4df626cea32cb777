// A worker's tasks, and its roots, as somebody who submits jobs meets them.

#include <gmock/gmock.h>
#include <sys/file.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/ascii.h"
#include "tests/cluster/cluster_fixture.h"
#include "tests/models/hf/http_server.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class TasksTest : public ClusterTest {
 protected:
  TasksTest() {
    dir_.Write("outside/secret.txt", std::string(2000, 's'));
    StartServer();
  }

  // With the fake rank, once it has joined.
  Process& Join(const std::string& name, Words words, const Environment& variables = {}) {
    Environment environment = Role("worker");
    environment.insert(variables.begin(), variables.end());
    words.insert(words.begin(), {BuiltProgram("zerod"), "worker", "--name", name, "--rank-program",
                                 BuiltProgram("fake_rank")});
    Process& worker =
        *workers_.emplace(name, std::make_unique<Process>(words, environment))->second;
    worker.WaitForLine("joined");
    return worker;
  }

  std::string SubmitOn(const std::string& model, const std::string& data, const std::string& out,
                       Words words = {}) const {
    words.insert(words.begin(), {"submit", "--model", model, "--data", data, "--out", root_ / out,
                                 "--steps", "2", "--seq-len", "16"});
    return std::string(absl::StripAsciiWhitespace(Do(words)));
  }

  std::vector<int64_t> MetricsSteps(const std::string& out) const {
    std::vector<int64_t> steps;
    std::ifstream lines(root_ / out / "metrics.jsonl");
    for (std::string line; std::getline(lines, line);) steps.push_back(Json::parse(line)["step"]);
    return steps;
  }

  pid_t AwaitPreparer(const std::string& id) const {
    const std::string mark = "preparing job " + id + " in process ";
    AwaitReason(id, "prepar");
    const absl::Time deadline = absl::Now() + kProcessDeadline;
    while (absl::Now() < deadline) {
      const std::string log = Do({"logs", "--worker", "a"});
      if (const size_t at = log.rfind(mark); at != std::string::npos) {
        return std::stoi(log.substr(at + mark.size()));
      }
    }
    throw std::runtime_error("nobody prepares job " + id);
  }

  static bool Ends(pid_t pid) {
    const absl::Time deadline = absl::Now() + kProcessDeadline;
    while (kill(pid, 0) == 0 && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(10));
    return kill(pid, 0) != 0;
  }

  static Environment Hub(const FakeHttpServer& hub, const fs::path& home) {
    return {{"HF_ENDPOINT", hub.url()}, {"HF_HOME", home},        {"HF_HUB_CACHE", ""},
            {"HF_TOKEN", ""},           {"HF_HUB_OFFLINE", ""},   {"HF_HUB_ETAG_TIMEOUT", "600"},
            {"HF_TOKEN_PATH", ""},      {"no_proxy", "127.0.0.1"}};
  }

  const fs::path model_ = root_ / "model";
  const fs::path data_ = root_ / "squares.txt";
  const fs::path outside_ = dir_ / "outside";
};

TEST_F(TasksTest, NoPathOfAJobLeadsOutOfTheRoots) {
  Join("a", {"--root", root_});
  const auto link = [this](const std::string& name, const fs::path& target) {
    fs::create_directories((root_ / name).parent_path());
    fs::create_symlink(target, root_ / name);
    return root_ / name;
  };
  const fs::path secret = outside_ / "secret.txt";
  fs::copy(model_, root_ / "linked-model");
  link("linked-model/vocab.json", secret);
  link("linked-data/deep/part.txt", secret);
  link("linked-out/logs", outside_);
  link("away", outside_);
  const std::string tensorboard = "tensorboard.output_path=" + outside_.native();
  const std::pair<std::string, std::string> jobs[] = {
      {SubmitOn(root_ / "linked-model", data_, "1"), "vocab.json leads outside"},
      {SubmitOn(model_, root_ / "linked-data", "2"), "part.txt leads outside"},
      {SubmitOn(model_, root_ / "linked-d*/*/*.txt", "3"), "part.txt"},
      {SubmitOn(model_, data_, "linked-out"), "logs leads outside"},
      {SubmitOn(model_, data_, "away/4"), "away/4 leads outside"},
      {SubmitOn(model_, data_, "5", {"--eval-data", secret}), "secret.txt is outside"},
      {SubmitOn(model_, data_, "6", {"--chat-template", secret}), "secret.txt is outside"},
      {SubmitOn(model_, data_, "9", {"--trace", secret}), "secret.txt is outside"},
      {SubmitOn(model_, data_, "7", {"--from-checkpoint", root_ / "away"}), "away leads outside"},
      {SubmitOn(model_, data_, "8", {"--set", "tensorboard.enabled=true", "--set", tensorboard}),
       "is outside"}};
  for (const auto& [id, why] : jobs) EXPECT_TRUE(Ended(Try({"wait", id}), 2, {why}));
  EXPECT_EQ(std::distance(fs::directory_iterator(outside_), {}), 1);
  EXPECT_FALSE(fs::exists(root_ / "8"));

  const std::string id = SubmitOn(model_, data_, "good");
  Do({"wait", id});
  fs::remove(root_ / "good/logs/rank-0.log");
  link("good/logs/rank-0.log", data_);
  link("good/model/leak", secret);
  EXPECT_TRUE(Ended(Try({"logs", id}), 2, {"leads out of the job's folder"}));
  Do({"fetch", id, "--out", dir_ / "laptop"});
  EXPECT_TRUE(fs::exists(dir_ / "laptop/model/weights"));
  EXPECT_FALSE(fs::exists(dir_ / "laptop/model/leak"));
  EXPECT_THAT(Try({"checkpoints", id, "export", "--out", root_ / "away/export"}).err,
              HasSubstr("leads outside"));
}

TEST_F(TasksTest, AWorkerThatCannotServeAJobLeavesItToOneThatCan) {
  // Only the worker can know that the model's files are links to a folder that it lacks.
  fs::rename(model_ / "model.safetensors", outside_ / "weights");
  fs::create_symlink(outside_ / "weights", model_ / "model.safetensors");
  Join("a", {"--root", root_});
  Join("b", {"--root", root_, "--read-root", outside_});
  Join("c", {"--root", root_});
  const Json end =
      Report({"wait", SubmitOn(model_, data_, "out", {"--min-workers", "1", "--workers", "3"})});
  EXPECT_EQ(end["state"], "succeeded");
  EXPECT_EQ(end["recoveries"], 0);
  EXPECT_THAT(Try({"watch", "1", "--history"}).output(),
              HasSubstr("model.safetensors leads outside"));
  EXPECT_EQ(Json::parse(ReadFile(root_ / "out/summary.json").value())["peak_rss_bytes"].size(), 1);
}

TEST_F(TasksTest, APreparationThatHangsOrCrashesHarmsNothingAndCanBeCancelled) {
  std::atomic<int> requests = 0;
  const FakeHttpServer silent([&requests](const std::string&) {
    ++requests;
    return "";
  });
  Join("a", {"--root", root_}, Hub(silent, dir_ / "home"));
  const std::string id = SubmitOn("org/tiny", data_, "out");
  const pid_t first = AwaitPreparer(id);
  kill(first, SIGKILL);
  ASSERT_TRUE(Ends(first));
  const ProcessResult crashed = Try({"wait", id});
  EXPECT_TRUE(Ended(crashed, 1, {"preparing job " + id, "SIGKILL"}));

  const int before = requests;
  const std::string next = SubmitOn("org/tiny", data_, "next");
  const pid_t second = AwaitPreparer(next);
  Await({"status", next}, [&](const Json&) { return requests > before; });
  Do({"cancel", next});
  EXPECT_TRUE(Ends(second));
  EXPECT_FALSE(fs::exists(root_ / "next"));
  Do({"wait", SubmitOn(model_, data_, "out")});
}

TEST_F(TasksTest, AHubModelIsKeptInTheRootsAndFetchedWithTheWorkersToken) {
  dir_.Write("home/token", "the-workers-token");
  const FakeHttpServer hub([this](const std::string& request) {
    const std::vector<std::string> words = absl::StrSplit(request, ' ');
    const std::string name = fs::path(words[1]).filename();
    const absl::StatusOr<std::string> body = ReadFile(model_ / name);
    const size_t etag = std::hash<std::string>()(name);
    const int code = !absl::StrContains(request, "the-workers-token") ? 401 : body.ok() ? 200 : 404;
    return absl::StrCat("HTTP/1.1 ", code,
                        " -\r\nConnection: close\r\nX-Repo-Commit: ", std::string(40, 'c'),
                        "\r\nETag: \"", etag, "\"\r\nContent-Length: ", body.value_or("").size(),
                        "\r\n\r\n", words[0] == "GET" ? body.value_or("") : "");
  });
  Join("a", {"--root", root_}, Hub(hub, dir_ / "home"));
  EXPECT_TRUE(Ended(Try({"wait", SubmitOn("org/tiny", data_, "out")}), 0));
  EXPECT_TRUE(fs::is_directory(root_ / "hub-cache/models--org--tiny"));
  EXPECT_FALSE(fs::exists(dir_ / "home/hub"));
  workers_.clear();  // Before the hub that it might call.
}

TEST_F(TasksTest, TheMetricsHaveEachStepOnceThroughACrashAndAResume) {
  Join("a", {"--root", root_}, {{"FAKE_EVENTS", "0:4:kill@1"}});
  const auto run = [this](const char* steps) {
    return Report({"wait", Submit("out", {"--steps", steps, "--checkpoint-every", "2"})});
  };
  const Json first = run("5");
  EXPECT_THAT(MetricsSteps("out"), testing::ElementsAre(1, 2, 3, 4, 5));
  const Json summary = Json::parse(ReadFile(root_ / "out/summary.json").value());
  EXPECT_EQ(summary["recoveries"], 1);
  EXPECT_EQ(summary["final_loss"], first["loss"]);

  EXPECT_EQ(run("5")["weights_hash"], first["weights_hash"]);
  EXPECT_FALSE(fs::exists(root_ / "out/model.old"));
  run("7");
  EXPECT_THAT(MetricsSteps("out"), testing::ElementsAre(1, 2, 3, 4, 5, 6, 7));
  EXPECT_TRUE(
      Ended(Try({"wait", Submit("out", {"--steps", "9", "--seed", "1"})}), 2, {"another job"}));

  const std::string from = root_ / "out/checkpoints/step-7";
  const std::string fork =
      Submit("fork", {"--steps", "8", "--lr", "0.5", "--from-checkpoint", from});
  EXPECT_THAT(Try({"watch", fork, "--history"}).output(),
              HasSubstr("differs from the checkpoint's"));
  EXPECT_THAT(MetricsSteps("fork"), testing::ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
  EXPECT_TRUE(Ended(Try({"wait", Submit("short", {"--steps", "3", "--from-checkpoint", from})}), 2,
                    {"it is of step 7"}));
  EXPECT_FALSE(fs::exists(root_ / "short"));
}

TEST_F(TasksTest, AJobsResultsAreItsOwn) {
  Join("a", {"--root", root_});
  const auto run = [this](const Words& flags) {
    std::string id = Submit("out", flags);
    Try({"wait", id});
    return id;
  };
  const auto fetch = [this](const std::string& id) {
    return Try({"fetch", id, "--out", dir_ / "laptop", "--force"});
  };
  const std::string first = run({"--steps", "2"});
  const std::string refused = run({"--steps", "2", "--seed", "1"});
  EXPECT_TRUE(Ended(fetch(refused), 2, {"ended before it began"}));
  EXPECT_TRUE(Ended(Try({"logs", refused}), 2, {"no rank of it has started", "another job"}));
  const std::string repeated = run({"--steps", "2"});
  EXPECT_TRUE(Ended(fetch(first), 0));
  EXPECT_TRUE(Ended(fetch(repeated), 0));

  const std::string extended = run({"--steps", "3"});
  EXPECT_TRUE(Ended(fetch(extended), 0));
  EXPECT_TRUE(Ended(fetch(first), 2, {"a later job has taken over", "model.old"}));
  EXPECT_TRUE(Ended(Try({"checkpoints", first, "delete", "step-2"}), 2, {"a later job"}));
  EXPECT_TRUE(Ended(Try({"logs", first}), 0));
}

TEST_F(TasksTest, APausedJobWhoseFolderAnotherHasTakenFails) {
  StartWorker("a", "fake_rank", {1});
  const std::string id = Submit("out", {"--steps", "3"});
  Await({"status", id}, [](const Json& status) { return status["state"] == "running"; });
  Do({"pause", id});
  Words train = JobFlags("out", {"--rank-program", BuiltProgram("fake_rank"), "--steps", "1"});
  train.insert(train.begin(), "train");
  // The paused job's rank may hold the lock for another moment.
  const absl::Time deadline = absl::Now() + kProcessDeadline;
  while (Try(train).exit_code != 0) ASSERT_LT(absl::Now(), deadline);
  Release(1);
  Do({"resume", id});
  EXPECT_TRUE(Ended(Try({"wait", id}), 2, {"a later job has taken over"}));
}

TEST_F(TasksTest, AnAdapterContinuesOnlyOnItsOwnBase) {
  Join("a", {"--root", root_});
  const std::string id = SubmitOn(model_, data_, "out", {"--lora-rank", "2"});
  Do({"wait", id});
  ModelFixture other = ModelFixture::Gpt2();
  other.fill = [](const ParameterSpec&, std::span<float> values) { std::ranges::fill(values, 1); };
  const std::string fork = SubmitOn(other.Write(root_ / "other"), data_, "fork",
                                    {"--lora-rank", "2", "--from-checkpoint", id});
  EXPECT_TRUE(Ended(Try({"wait", fork}), 2, {"it is of another model"}));
}

TEST_F(TasksTest, ACancelLeavesNoUnfinishedSave) {
  StartWorker("a", "fake_rank", {2});
  const std::string id = Submit("out", {"--steps", "3"});
  Do({"wait", id, "--step", "1"});
  const fs::path saving = root_ / "out/checkpoints/.step-1~saving-1";
  dir_.Write(saving / "shard-00000.safetensors", "");
  Do({"cancel", id});
  Await({"status", id}, [&](const Json&) { return fs::is_empty(saving.parent_path()); });
}

TEST_F(TasksTest, NobodyTakesOverTheFolderOfARunningJob) {
  StartWorker("a", "fake_rank", {2});
  const std::string id = Submit("out", {"--steps", "3"});
  Do({"wait", id, "--step", "1"});
  fs::create_symlink("out", root_ / "alias");
  EXPECT_TRUE(Ended(Try({"wait", Submit("alias", {"--steps", "3"})}), 2, {"another job is using"}));
  const Words traced = {"--trace", root_ / "alias/metrics.jsonl"};
  EXPECT_TRUE(
      Ended(Try({"wait", Submit("other", traced)}), 2, {"--trace", "another job is using"}));
  Words train = JobFlags("out", {"--rank-program", BuiltProgram("fake_rank")});
  train.insert(train.begin(), "train");
  EXPECT_TRUE(Ended(Try(train), 2, {"a submitted job"}));
  Release(2);
  Do({"wait", id});
}

TEST_F(TasksTest, MetricsThatAreCutOrDeletedAreCompletedFromTheStore) {
  StartWorker("a", "fake_rank", {3, 5});
  const std::string id = Submit("out", {"--steps", "7"});
  const fs::path metrics = root_ / "out/metrics.jsonl";
  const auto await_hold = [&](const std::string& step) {
    while (!absl::StrContains(Do({"logs", id}), "holding before step " + step)) continue;
  };
  Do({"wait", id, "--step", "2"});
  await_hold("3");
  fs::resize_file(metrics, 10);
  Release(3);
  await_hold("5");
  EXPECT_THAT(MetricsSteps("out"), testing::ElementsAre(1, 2, 3, 4));
  Do({"pause", id, "--no-wait"});
  Release(5);
  Await({"status", id}, [](const Json& status) { return status["state"] == "paused"; });
  fs::remove(metrics);
  Do({"resume", id});
  Do({"wait", id});
  EXPECT_THAT(MetricsSteps("out"), testing::ElementsAre(1, 2, 3, 4, 5, 6, 7));
}

TEST_F(TasksTest, APausedJobWhoseFilesAreDeletedFailsWhenItIsResumed) {
  StartWorker("a", "fake_rank", {2});
  for (const auto& [out, deleted] : {std::pair{"1", "1"}, {"2", "2/state"}}) {
    const std::string id = Submit(out, {"--steps", "5"});
    Do({"wait", id, "--step", "1"});
    Do({"pause", id, "--no-wait"});
    Release(2);
    Await({"status", id}, [](const Json& status) { return status["state"] == "paused"; });
    fs::remove(root_ / "release2");
    fs::remove_all(root_ / deleted);
    Do({"resume", id});
    EXPECT_TRUE(Ended(Try({"wait", id}), 2, {root_ / deleted, "deleted or moved"}));
  }
  EXPECT_FALSE(fs::exists(root_ / "1"));
}

TEST_F(TasksTest, APreparationWaitsForItsFolderAndSaysSoAndOthersGoAhead) {
  Join("a", {"--root", root_});
  dir_.Write(root_ / "out/state/zerod.lock", "");
  std::string id;
  {
    const File lock = File::Open(root_ / "out/state/zerod.lock").value();
    ASSERT_EQ(flock(lock.descriptor(), LOCK_SH), 0);
    id = SubmitOn(model_, data_, "out");
    AwaitReason(id, "Waiting for an earlier job");
    Do({"wait", SubmitOn(model_, data_, "other")});
  }
  Do({"wait", id});
  EXPECT_TRUE(Ended(Try({"fetch", id, "model", "sumary.json", "--out", dir_ / "laptop"}), 2,
                    {"no sumary.json"}));
  const Words from = {"--from-checkpoint", root_ / "out/checkpoints/step-1"};
  EXPECT_TRUE(
      Ended(Try({"wait", SubmitOn(model_, data_, "fork", from)}), 2, {"--keep-checkpoints"}));
}

TEST_F(TasksTest, APauseThatCannotSaveFailsAndTheJobRunsOn) {
  Join("a", {"--root", root_},
       {{"FAKE_EVENTS", "0:2:hold,0:2:full,0:3:hold"}, {"FAKE_RELEASE", root_ / "release"}});
  const std::string id = Submit("out", {"--steps", "4"});
  Do({"wait", id, "--step", "1"});
  const std::unique_ptr<Process> pause = Start({"pause", id});
  pause->WaitForLine("will pause");
  Release(2);
  EXPECT_TRUE(Ended(pause->Wait(), 1, {"did not pause", "step 2 was not saved"}));
  Release(3);
  Do({"wait", id});
}

TEST_F(TasksTest, AJobMustFitInMemoryOnItsLeastNumberOfWorkers) {
  Join("a", {"--root", root_});
  Json config = Json::parse(ReadFile(model_ / "config.json").value());
  config.update({{"n_embd", 1024}, {"n_head", 16}, {"n_layer", 24}});
  dir_.Write(model_ / "config.json", config.dump());
  const auto submit = [this](const char* least) {
    return SubmitOn(
        model_, data_, least,
        {"--from-scratch", "--worker-memory", "2.25", "--workers", "64", "--min-workers", least});
  };
  EXPECT_TRUE(Ended(Try({"wait", submit("1")}), 2, {"--min-workers 1 is too few"}));
  const std::string id = submit("4");
  AwaitReason(id, "it needs 4");
  EXPECT_TRUE(Ended(Try({"resize", id, "1"}), 2, {"would not fit in memory on 1 ", "or more"}));
  Do({"resize", id, "4"});
}

TEST_F(TasksTest, AJobThatWasPreparedAloneSharesTheCoresWithAWorkerThatJoinsLater) {
  Join("a", {"--root", root_}, {{"FAKE_EVENTS", "0:1:hold"}, {"FAKE_RELEASE", root_ / "release"}});
  const std::string id = SubmitOn(model_, data_, "out", {"--min-workers", "1", "--workers", "2"});
  Await({"status", id}, [](const Json& status) { return status["state"] == "running"; });
  Join("b", {"--root", root_});
  Release(1);
  Do({"wait", id});
  const int cores = Report({"workers"})[0]["threads"];
  EXPECT_THAT(Do({"logs", id}), HasSubstr(absl::StrCat("OMP_NUM_THREADS=", cores, " ")));
  EXPECT_THAT(Do({"logs", id, "--rank", "1"}),
              HasSubstr(absl::StrCat("OMP_NUM_THREADS=", std::max(cores / 2, 1), " ")));
}

TEST_F(TasksTest, RetentionSparesACheckpointUntilTheJobThatStartsFromItHasItsCopy) {
  StartWorker("a", "zerod-rank");
  const std::string id = Submit("out", {"--steps=10000000", "--checkpoint-every=1"});
  Do({"wait", id, "--step", "1"});
  Do({"pause", id});
  const int64_t step = Report({"status", id})["step"];
  const fs::path wanted = root_ / absl::StrCat("out/checkpoints/step-", step);
  const auto run_on = [&] {
    const int64_t later = Report({"status", id})["step"].get<int64_t>() + 5;
    Do({"resume", id});
    Do({"wait", id, "--step", std::to_string(later)});
    Do({"pause", id});
  };

  // No worker has its data yet. It names the checkpoint through a link.
  fs::create_symlink(wanted, root_ / "link");
  const std::string fork(absl::StripAsciiWhitespace(
      Do({"submit", "--model", model_, "--data", outside_ / "secret.txt", "--out", root_ / "fork",
          "--seq-len=16", "--precision=fp32", "--steps", std::to_string(step + 1),
          "--from-checkpoint", root_ / "link"})));
  run_on();
  EXPECT_EQ(std::distance(fs::directory_iterator(root_ / "out/checkpoints"), {}), 3);
  workers_.emplace("b", Start({"worker", "--root", root_, "--read-root", outside_}, "worker"));
  Do({"wait", fork});
  EXPECT_TRUE(fs::exists(wanted));
  run_on();
  EXPECT_FALSE(fs::exists(wanted));
}

TEST_F(TasksTest, AWorkerRefusesToStartOnWhatCouldNotWork) {
  const auto start = [this](Words words) {
    words.insert(words.begin(), {"worker", "--root", root_});
    return Try(words, "worker");
  };
  EXPECT_TRUE(Ended(start({"--read-root", dir_ / "none"}), 2, {"none is not a folder"}));
  EXPECT_TRUE(Ended(start({"--rank-program", "/bin/false"}), 2, {"did not say what it offers"}));
  EXPECT_TRUE(Ended(start({"--rank-program", BuiltProgram("fake_rank"), "--device", "cuda:1"}), 2,
                    {"0 GPUs"}));
}

}  // namespace
}  // namespace zerod
