#include <gtest/gtest.h>

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "storage/safetensors.h"
#include "tests/cluster/cluster_fixture.h"

namespace zerod {
namespace {

using ParameterTest = ClusterTest;

// It has more than one piece for the ranks to gather, and several chunks to relay.
TEST_F(ParameterTest, ALargeTensorComesWholeAndAStoppedReaderHoldsUpNothing) {
  ModelFixture model = ModelFixture::Gpt2();
  model.config["vocab_size"] = "40000";
  std::filesystem::remove_all(root_ / "model");
  model.Write(root_ / "model");
  StartServer();
  for (const char* name : {"a", "b"}) StartWorker(name, "zerod-rank");
  const std::string id = Submit("out", {"--steps=10000000", "--workers=2", "--stage=3", "--lr=0"});
  Do({"wait", id, "--step", "1"});

  // With the job suspended, the first reader gets no bytes before it is stopped too.
  const ParameterSpec wanted = ListParameters(model.Spec())[0];
  ASSERT_EQ(wanted.numel(), 40000 * 32);
  Process& worker = *workers_.find("a")->second;
  worker.SignalGroup(SIGSTOP);
  const std::unique_ptr<Process> slow = Start({"param", id, wanted.name, "--out", dir_ / "slow"});
  const int64_t step = Report({"status", id})["step"];
  Report({"workers"});
  slow->Signal(SIGSTOP);
  worker.SignalGroup(SIGCONT);
  Do({"wait", id, "--step", std::to_string(step + 5)});
  Do({"param", id, wanted.name, "--out", dir_ / "quick"});
  slow->Signal(SIGCONT);
  EXPECT_TRUE(Ended(slow->Wait(), 0));

  std::vector<float> expected(wanted.numel());
  FillPseudoRandom(wanted, expected);
  for (const char* name : {"slow", "quick"}) {
    const File file = File::Open(dir_ / name).value();
    std::vector<float> values(wanted.numel());
    ASSERT_TRUE(ReadFloats(file, ReadSafetensorsHeader(file).value().at(0), 0, values).ok());
    EXPECT_TRUE(values == expected) << name;
  }
}

}  // namespace
}  // namespace zerod
