// Processes that come late, never or twice, and ones that die. The rank is fake_rank.

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/cluster/cluster_fixture.h"

namespace zerod {
namespace {

using PoolTest = ClusterTest;
using testing::HasSubstr;

constexpr char kOneShort[] = "it needs 4, and the pool has 3 free";

TEST_F(PoolTest, AJobWaitsForItsLeastWorkersAndEachFailureIsNamed) {
  StartServer();  // Only to find a free port.
  StopServer();
  for (const char* name : {"north", "east"}) StartWorker(name, "fake_rank", {4});
  Words submit = JobFlags("out", {"--steps", "5", "--workers", "4", "--checkpoint-every", "2",
                                  "--connect-timeout", "300"});
  submit.insert(submit.begin(), "submit");
  const std::unique_ptr<Process> early = Start(submit);
  StartServer();
  ASSERT_EQ(early->Wait().out, "1\n");
  const std::unique_ptr<Process> watch = Start({"watch", "1", "--history", "--json"});
  const std::unique_ptr<Process> wait = Start({"wait", "1"});
  StartWorker("south", "fake_rank", {4});

  // The fourth never starts, and a second "south" does not count for it.
  EXPECT_EQ(AwaitReason("1", kOneShort)["state"], "queued");
  EXPECT_TRUE(Ended(StartWorker("south").Wait(), 1, {"south", "already"}));
  EXPECT_EQ(Report({"workers"}).size(), 3);
  EXPECT_TRUE(Ended(Try({"wait", "1", "--timeout", "0.5"}), 1, {"after 0.5 s, job 1 is"}));
  EXPECT_EQ(Report({"status", "1"})["step"], 0);

  Process& west = StartWorker("west", "fake_rank", {4});
  Do({"wait", "1", "--step", "3"});
  west.SignalGroup(SIGKILL);
  const Json short_handed = AwaitReason("1", kOneShort);
  EXPECT_EQ(short_handed["state"], "recovering");
  EXPECT_EQ(short_handed["step"], 2);
  EXPECT_THAT(Do({"status", "1"}), HasSubstr("west"));

  Release(4);
  StartWorker("west");
  EXPECT_TRUE(Ended(wait->Wait(), 0, {"waiting for", "succeeded after step 5"}));
  const std::string seen = watch->Wait().out;
  for (const Json& step : Watched(seen, "step")) EXPECT_EQ(step["workers"], 4);
  std::vector<std::string> causes;
  for (const Json& event : Watched(seen, "event")) {
    if (event["kind"] == "went_back") causes.push_back(event["message"]);
  }
  EXPECT_THAT(causes, testing::ElementsAre(HasSubstr("west")));
}

TEST_F(PoolTest, AWorkerWhoseRanksDieAsTheyStartFailsNoJobAndIsShownAsSetAside) {
  StartServer();
  workers_.emplace("bad", Start({"worker", "--name", "bad", "--root", root_, "--no-query",
                                 "--rank-program", "/bin/false"},
                                "worker"));
  StartWorker("good", "fake_rank", {1});
  AwaitWorkers(2);
  for (const char* out : {"1", "2", "3", "4"}) Submit(out, {"--steps", "2"});
  AwaitReason("4", "bad is set aside for");
  EXPECT_EQ(Report({"workers"})[0]["state"], "set_aside");
  EXPECT_THAT(Do({"workers"}), HasSubstr("on bad exited with status 1"));
  Release(1);
  for (const char* id : {"1", "2", "3", "4"}) Do({"wait", id});
}

TEST_F(PoolTest, AWorkerLeavesOnAHangUpOnceItsJobHasSaved) {
  std::signal(SIGHUP, SIG_DFL);  // The tests may be running under nohup.
  StartServer();
  Process& worker = StartWorker("a", "fake_rank", {2});
  const std::string id = Submit("out", {"--steps", "5"});
  Do({"wait", id, "--step", "1"});
  worker.SignalGroup(SIGHUP);
  Await({"workers"}, [](const Json& workers) { return workers.at(0)["state"] == "draining"; });
  Release(2);
  EXPECT_EQ(worker.Wait().signal, SIGHUP);
  EXPECT_EQ(Report({"status", id})["checkpoint_step"], 2);
}

TEST_F(PoolTest, TheQueueAndAWatchOutliveTheCoordinator) {
  StartServer();
  StartWorker("a", "fake_rank", {3});
  const std::string first = Submit("first", {"--steps", "4"});
  const std::unique_ptr<Process> watch = Start({"watch", first, "--history"});
  watch->WaitForLine("step 2  loss 0.1667");
  const Words second = {"--steps", "2", "--request-id", "once"};
  EXPECT_EQ(Submit("second", second), "2");
  const std::unique_ptr<Process> hasty = Start({"watch", first, "--connect-timeout", "0"});
  hasty->WaitForLine("running on 1 worker");
  StopServer();
  EXPECT_TRUE(Ended(hasty->Wait(), 1, {"cannot reach the coordinator"}));
  EXPECT_TRUE(Ended(Try({"jobs", "--connect-timeout", "0"}), 1,
                    {"cannot reach the coordinator at " + address_}));
  StartServer();
  EXPECT_EQ(Submit("second", second), "2");
  Release(3);

  const ProcessResult watched = watch->Wait();
  EXPECT_TRUE(Ended(watched, 0, {"lost the coordinator", "Training ", "Succeeded"}));
  std::string steps;
  for (const std::string_view line : absl::StrSplit(watched.out, '\n')) {
    if (line.starts_with("step ")) steps += line[5];
  }
  EXPECT_EQ(steps, "1234");
  EXPECT_THAT(Do({"watch", first, "--history"}),
              testing::ContainsRegex("Running from step 1.*step 4  loss.*Saved step 4"));
  EXPECT_EQ(Report({"wait", "2"})["recoveries"], 0);
  EXPECT_EQ(Report({"jobs"}).size(), 2);
  EXPECT_EQ(Report({"jobs", "--limit", "1"})[0]["id"], "2");
  EXPECT_THAT(Do({"jobs", "--active"}), HasSubstr("No job is active"));
}

TEST_F(PoolTest, AWrongJobFailsAloneAndItsWordsCannotDriveTheTerminal) {
  StartServer();
  StartWorker("a");
  const std::string wrong = Submit("\033[2Jout", {"--eval-data", root_ / "\033]0;absent\a"});
  const std::string right = Submit("right", {"--steps", "2"});
  const ProcessResult failed = Try({"wait", wrong});
  EXPECT_TRUE(Ended(failed, 2, {R"(\x1b]0;absent\x07)"}));
  Do({"wait", right});
  const std::string seen = failed.output() + Do({"status", wrong}) + Do({"jobs"}) +
                           Do({"jobs", "--json"}) + Try({"watch", wrong}).output();
  EXPECT_THAT(seen, HasSubstr(R"(\x1b[2Jout)"));
  EXPECT_EQ(seen.find_first_of("\033\a"), std::string::npos);
}

TEST_F(PoolTest, WrongCommandsAreNamed) {
  StartServer();
  const std::string id = Submit("out", {});
  AwaitReason(id, "worker");
  const std::vector<std::pair<Words, std::string>> cases = {
      {{"status", "7"}, "no job '7'"},
      {{"set", id, "momentum=1"}, "lr=X"},
      {{"set", id, "lr=nan"}, "'nan'"},
      {{"resize", id, "1", "--min-workers", "2"}, "2"},
      {{"drain", "nobody"}, "nobody"},
      {{"logs"}, "--worker"},
      {{"param", id, "w"}, "running"},
      {{"checkpoints", id, "delete"}, "tag"},
      {{"checkpoints", id, "--out", "x"}, "export"},
      {{"fetch", id, "../other", "--out", dir_ / "x"}, "'../other'"},
      {{"submit", "--model", "a/b", "--out", "x"}, "--data"},
      {{"submit", "--model", "a/b", "--data", "d", "--out", "x", "--lease", "1"}, "--lease"},
      {{"submit", "--model", "a/b", "--data", "d", "--out", "x", "--from-checkpoint", id},
       "no checkpoint"},
      {{"worker"}, "--root"}};
  for (const auto& [words, part] : cases) {
    EXPECT_TRUE(Ended(Try(words), 2, {part})) << testing::PrintToString(words);
  }
  Do({"cancel", id});
  EXPECT_TRUE(Ended(Try({"wait", id}), 1, {"cancelled"}));
  EXPECT_TRUE(Ended(Try({"resume", id}), 2));
}

TEST_F(PoolTest, EachGpuGetsAWorkerThatIsReplacedIfItCrashes) {
  StartServer();
  const std::filesystem::path program =
      dir_.Write("two-gpus", "#!/bin/sh\necho zerod-catalog gpus 2\n");
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  const std::unique_ptr<Process> node =
      Start({"worker", "--root", root_, "--name=node", "--rank-program", program}, "worker");
  AwaitWorkers(2);
  const Json before = Report({"workers"});
  EXPECT_EQ(before[1]["name"], "node-1");
  EXPECT_EQ(before[1]["device_name"], "cuda:1");

  Do({"drain", "node-0"});
  for (const auto& [pid, command] : node->Group()) {
    if (absl::StrContains(command, "node-1")) kill(pid, SIGKILL);
  }
  Await({"workers"}, [&](const Json& now) {
    return now.size() == 1 && now[0]["join_time"] != before[1]["join_time"];
  });
  node->Signal(SIGTERM);
  EXPECT_TRUE(Ended(node->Wait(), 128 + SIGTERM, {"node-0 joined", "Starting it again"}));
  AwaitWorkers(0);
}

}  // namespace
}  // namespace zerod
