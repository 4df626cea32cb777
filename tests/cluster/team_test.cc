// A cluster that several people share, through the commands.

#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/cluster/cluster_fixture.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class TeamTest : public ClusterTest {
 protected:
  TeamTest() {
    StartServer();
    for (const char* user : {"ann", "bob"})
      Do({"users", "add", user, "--out", credentials_ / user});
  }

  ProcessResult SubmitAs(const std::string& user, const std::string& out,
                         const Words& flags) const {
    Words words = JobFlags(out, flags);
    words.insert(words.begin(), "submit");
    return Try(words, user);
  }
  Words Ids(Words filter) const {
    filter.insert(filter.begin(), "jobs");
    Words ids;
    for (const Json& job : Report(filter)) ids.push_back(job["id"]);
    return ids;
  }
  void AwaitState(const std::string& job, const std::string& state, int workers) const {
    Await({"status", job}, [&](const Json& status) {
      return status["state"] == state && status["workers"] == workers;
    });
  }
};

TEST_F(TeamTest, AJobThatIsPreemptedTwiceEndsWithTheUndisturbedHash) {
  for (const char* name : {"a", "b"}) StartWorker(name, "zerod-rank");
  AwaitWorkers(2);
  const Words job = {"--steps=300", "--min-workers=1", "--workers=2", "--threads=1"};
  const std::string hash = Report({"wait", Submit("alone", job)})["weights_hash"];

  // It is prepared beforehand, so that the other has no time to finish.
  const std::string urgent = Submit("urgent", {"--steps=100000", "--priority=1", "--workers=2"});
  AwaitState(urgent, "running", 2);
  Do({"pause", urgent});
  const std::string id = Submit("out", job);
  Do({"wait", id, "--step", "2"});
  Do({"resume", urgent});
  AwaitState(id, "queued", 0);
  Do({"pause", urgent});
  AwaitState(id, "running", 2);
  Do({"resize", urgent, "1"});
  Do({"resume", urgent});
  AwaitState(id, "running", 1);
  Do({"cancel", urgent});
  const Json end = Report({"wait", id});
  EXPECT_EQ(end["weights_hash"], hash);
  EXPECT_EQ(end["repeated_steps"], 0);
  std::vector<double> given;
  for (const Json& event : Watched(Do({"watch", id, "--history", "--json"}), "event")) {
    if (event["kind"] == "preempted") given.push_back(event["value"]);
  }
  EXPECT_THAT(given, ElementsAre(2, 1));
}

TEST_F(TeamTest, OnlyItsOwnerReadsOrDeletesAJobAndItsFilesGoOnlyWhenAskedFor) {
  StartWorker("a");
  AwaitWorkers(1);
  for (const char* name : {"kept", "gone", "mixed"}) {
    ASSERT_TRUE(Ended(SubmitAs("ann", name, {"--steps=2", "--name", name}), 0));
    Do({"wait", name});
  }
  EXPECT_TRUE(Ended(Try({"fetch", "gone", "--out", dir_ / "mine"}, "bob"), 2, {"belongs to ann"}));
  EXPECT_TRUE(Ended(Try({"delete", "gone"}, "bob"), 2, {"belongs to ann"}));
  EXPECT_TRUE(Ended(SubmitAs("bob", "stolen", {"--steps=3", "--from-checkpoint=2"}), 2,
                    {"belongs to ann"}));
  EXPECT_TRUE(Ended(SubmitAs("bob", "../elsewhere", {"--steps=2"}), 0,
                    {"warning", "no --root that holds"}));
  EXPECT_THAT(Ids({"--owner", "ann", "--state", "succeeded"}), ElementsAre("3", "2", "1"));
  EXPECT_THAT(Ids({"--state", "queued"}), ElementsAre("4"));
  EXPECT_THAT(Do({"watch", "gone", "--history"}), HasSubstr("Submitted (ann)"));

  dir_.Write(root_ / "mixed/notes.txt", "");
  for (const char* name : {"mine", "step-2-keep", "step-2.bak", "step-1~damaged-1"})
    fs::copy(root_ / "mixed/checkpoints/step-2", root_ / "mixed/checkpoints" / name);
  EXPECT_TRUE(Ended(Try({"delete", "kept"}, "ann"), 0));
  EXPECT_TRUE(Ended(Try({"delete", "gone", "mixed", "--files"}, "ann"), 0));
  EXPECT_THAT(Ids({}), ElementsAre("4"));
  EXPECT_TRUE(fs::exists(root_ / "kept/checkpoints/step-2"));
  EXPECT_FALSE(fs::exists(root_ / "gone"));
  EXPECT_THAT(FileSystem::Real().List(root_ / "mixed").value(),
              testing::UnorderedElementsAre("checkpoints", "notes.txt"));
  EXPECT_THAT(FileSystem::Real().List(root_ / "mixed/checkpoints").value(),
              testing::UnorderedElementsAre("mine", "step-2-keep", "step-2.bak"));

  Do({"users", "remove", "ann"});
  EXPECT_TRUE(Ended(Try({"jobs"}, "ann"), 2, {"token"}));
  EXPECT_EQ(Report({"users"}).size(), 1);
}

// By then the job has removed every checkpoint that the backup knows of.
TEST_F(TeamTest, AfterARestoreUsersAndEndedJobsAreBackAndAJobGoesOnFromItsNewestCheckpoint) {
  StartWorker("a", "fake_rank", {3, 9});
  ASSERT_TRUE(Ended(SubmitAs("bob", "short", {"--steps=1"}), 0));
  Do({"wait", "1"});
  ASSERT_TRUE(Ended(
      SubmitAs("ann", "out", {"--steps=10", "--checkpoint-every=2", "--keep-checkpoints=1"}), 0));
  Await({"status", "2"}, [](const Json& status) { return status["checkpoint_step"] == 2; });
  Do({"backup", dir_ / "backup"});
  EXPECT_TRUE(Ended(Try({"backup", dir_ / "backup"}), 2, {"exists"}));
  const Json ended = Report({"status", "1"});
  Release(3);
  Await({"status", "2"}, [](const Json& status) { return status["checkpoint_step"] == 8; });

  StopServer();
  fs::remove_all(dir_ / "state");
  fs::rename(dir_ / "backup", dir_ / "state");
  StartServer();
  EXPECT_EQ(Report({"status", "1"}), ended);
  Await({"status", "2"}, [](const Json& status) { return status["state"] == "running"; });
  Release(9);
  const ProcessResult seen = Try({"watch", "2", "--history"}, "ann");
  EXPECT_TRUE(Ended(seen, 0, {"restored from a backup", "Running from step 9"}));
  const std::string metrics = ReadFile(root_ / "out/metrics.jsonl").value();
  EXPECT_EQ(std::ranges::count(metrics, '\n'), 10);
}

}  // namespace
}  // namespace zerod
