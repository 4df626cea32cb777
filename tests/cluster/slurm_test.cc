// deploy/slurm/train.sbatch, with scripts in the place of Slurm's commands. tests/deploy/check has
// the real ones.

#include <csignal>
#include <filesystem>
#include <string>

#include "host/environment.h"
#include "tests/cluster/cluster_fixture.h"

namespace zerod {
namespace {

using SlurmTest = ClusterTest;

TEST_F(SlurmTest, APreemptionSavesWhetherItSignalsTheShellOrEveryProcess) {
  const auto add_command = [this](const std::string& name, const std::string& script) {
    std::filesystem::permissions(dir_.Write("bin/" + name, "#!/usr/bin/env bash\n" + script + "\n"),
                                 std::filesystem::perms::owner_all);
  };
  add_command("hostname", "echo localhost");
  add_command("srun", R"(while [[ $1 == --* ]]; do shift; done; exec "$@" --rank-program "$RANK")");
  add_command("zerod", R"(exec "$PROGRAM" "${@/0.0.0.0/127.0.0.1}")");
  for (const bool to_all : {false, true}) {
    const std::string out = to_all ? "all" : "shell";
    Words argv = JobFlags(out, {"--steps", "5"});
    argv.insert(argv.begin(), {"/usr/bin/env", "bash", SourcePath("deploy/slurm/train.sbatch")});
    Process batch(argv, {{"PATH", absl::StrCat((dir_ / "bin").native(), ":", Variable("PATH"))},
                         {"PROGRAM", BuiltProgram("zerod")},
                         {"RANK", BuiltProgram("fake_rank")},
                         {"SLURM_JOB_ID", "1"},
                         {"ZEROD_RUN_DIR", dir_.path()},
                         {"ZEROD_ROOT", root_},
                         {"FAKE_EVENTS", "0:3:hold"},
                         {"FAKE_RELEASE", root_ / (out + "-release")}});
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
