// deploy/slurm/train.sbatch, with scripts in the place of Slurm's commands. tests/deploy/check has
// the real ones.

#include <csignal>
#include <filesystem>
#include <string>

#include "absl/strings/match.h"
#include "host/environment.h"
#include "tests/cluster/cluster_fixture.h"

namespace zerod {
namespace {

class SlurmTest : public ClusterTest {
 protected:
  // The `tasks` are on one node, and `srun` is a script that gets their command.
  Process Batch(const std::string& out, int tasks, const std::string& srun) {
    AddCommand("hostname", "echo localhost");
    AddCommand("srun", absl::StrCat("while [[ $1 == --* ]]; do shift; done; ", srun));
    AddCommand("zerod", R"(exec "$PROGRAM" "${@/0.0.0.0/127.0.0.1}")");
    Words argv = JobFlags(out, {"--steps", "5"});
    argv.insert(argv.begin(), {"/usr/bin/env", "bash", SourcePath("deploy/slurm/train.sbatch")});
    return Process(argv, {{"PATH", absl::StrCat((dir_ / "bin").native(), ":", Variable("PATH"))},
                          {"PROGRAM", BuiltProgram("zerod")},
                          {"RANK", BuiltProgram("fake_rank")},
                          {"SLURM_JOB_ID", "1"},
                          {"SLURM_JOB_NUM_NODES", "1"},
                          {"SLURM_NTASKS", absl::StrCat(tasks)},
                          {"ZEROD_RUN_DIR", dir_.path()},
                          {"ZEROD_ROOT", root_},
                          {"FAKE_EVENTS", "0:3:hold"},
                          {"FAKE_RELEASE", root_ / (out + "-release")}});
  }

  void AddCommand(const std::string& name, const std::string& script) {
    std::filesystem::permissions(dir_.Write("bin/" + name, "#!/usr/bin/env bash\n" + script + "\n"),
                                 std::filesystem::perms::owner_all);
  }
};

TEST_F(SlurmTest, WarnsOfTasksThatDivideANodesGpus) {
  for (const int tasks : {1, 2}) {
    const std::string list = R"([[ $* != *--list-devices ]] || printf 'cuda:0\ncuda:0\n')";
    const auto ending = Batch("out", tasks, list).Wait();
    EXPECT_EQ(absl::StrContains(ending.err, "one task a node"), tasks == 2) << ending.err;
  }
}

TEST_F(SlurmTest, APreemptionSavesWhetherItSignalsTheShellOrEveryProcess) {
  for (const bool to_all : {false, true}) {
    const std::string out = to_all ? "all" : "shell";
    Process batch = Batch(out, 1, R"(exec "$@" --rank-program "$RANK")");
    batch.WaitForLine("step 2");
    to_all ? batch.SignalGroup(SIGTERM) : batch.Signal(SIGTERM);
    batch.WaitForLine("will pause");
    dir_.Write(root_ / (out + "-release"), "");
    EXPECT_TRUE(Ended(batch.Wait(), 128 + SIGTERM));
    EXPECT_TRUE(std::filesystem::exists(root_ / out / "checkpoints/step-3/manifest.json")) << out;
  }
}

}  // namespace
}  // namespace zerod
