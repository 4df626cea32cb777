// examples/spirals.cc: a user's own model and data get all that a built-in one does.

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/ascii.h"
#include "tests/cluster/cluster_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using testing::HasSubstr;

class OwnModelTest : public ClusterTest {
 protected:
  // With a constant learning rate, so that jobs of different lengths compare.
  Words Command(const std::string& command, const std::string& out, Words words) const {
    words.insert(words.begin(), {command, "--model=classifier", "--data=spirals", "--out",
                                 root_ / out, "--lr=0.01", "--set=scheduler=null", "--reproducible",
                                 "--precision=fp32", "--batch-size=24", "--micro-batch-size=8",
                                 "--set=zero_optimization.stage3_param_persistence_threshold=0"});
    return words;
  }
  std::string SubmitOwn(const std::string& out, const Words& words) const {
    return std::string(absl::StripAsciiWhitespace(Do(Command("submit", out, words))));
  }
  std::string Text(const std::string& name) const { return ReadFile(root_ / name).value(); }

  // The step, the loss, the learning rate and the norm of each line.
  std::vector<std::string> Curve(const std::string& out) const {
    std::vector<std::string> curve;
    std::ifstream lines(root_ / out / "metrics.jsonl");
    for (std::string line; std::getline(lines, line);)
      curve.push_back(line.substr(0, line.find("loss_scale")));
    return curve;
  }
};

TEST_F(OwnModelTest, ItOutlivesAWorkerAndEndsWithTheBitsOfAnUndisturbedRun) {
  StartServer();
  StartWorker("built-in");
  Process& first = StartWorker("a", "spirals");
  StartWorker("b", "spirals");
  AwaitWorkers(3);
  const std::string id = SubmitOwn("out", {"--steps=10000000", "--stage=3", "--workers=3",
                                           "--min-workers=1", "--checkpoint-every=25"});
  Do({"wait", id, "--step", "110"});
  EXPECT_EQ(Report({"status", id})["workers"], 2);
  EXPECT_EQ(Report({"param", id, "middle.weight"})["shape"], Json({64, 64}));
  EXPECT_TRUE(Ended(Try({"param", id, "middle"}), 2, {"middle.weight, middle.bias"}));
  first.SignalGroup(SIGKILL);
  Await({"status", id}, [](const Json& status) {
    return status["workers"] == 1 && status["tokens_per_second"].is_number();
  });
  Do({"pause", id});
  const std::string steps = std::to_string(Report({"status", id})["step"].get<int64_t>() + 5);
  Do({"cancel", id});

  const Words to_the_end = {"--steps", steps, "--eval-data=spirals-test"};
  const std::string resumed = SubmitOwn("out", to_the_end);
  const Json end = Report({"wait", resumed});
  Words alone = Command("train", "alone", to_the_end);
  alone.insert(alone.end(),
               {"--rank-program", BuiltProgram("spirals"), "--workers=2", "--stage=1"});
  Do(alone);
  const Json summary = Json::parse(Text("alone/summary.json"));
  EXPECT_EQ(summary["weights_hash"], end["weights_hash"]);
  EXPECT_EQ(summary["eval_loss"], Json::parse(Text("out/summary.json"))["eval_loss"]);
  EXPECT_LT(summary["eval_loss"].get<double>(), 0.3);  // Guessing gives 1.1.
  EXPECT_EQ(Curve("out"), Curve("alone"));

  Do({"checkpoints", resumed, "export", "--out", root_ / "export"});
  EXPECT_EQ(Text("export/model.safetensors"), Text("alone/model/model.safetensors"));
}

TEST_F(OwnModelTest, AChangedRateOutlastsTheJobThatWasToldOfIt) {
  StartServer();
  StartWorker("a", "spirals");
  AwaitWorkers(1);
  const std::string id = SubmitOwn("out", {"--steps=10000000"});
  Do({"set", id, "lr=0.002"});
  Await({"status", id}, [](const Json& status) { return status["lr"] == 0.002; });
  Do({"pause", id});
  const std::string steps = std::to_string(Report({"status", id})["step"].get<int64_t>() + 1);
  Do({"cancel", id});
  // Only the manifest can tell `train`, which has a coordinator of its own.
  Do(Command("train", "out",
             {"--steps", steps, "--workers=1", "--rank-program", BuiltProgram("spirals")}));
  EXPECT_THAT(Curve("out").back(), HasSubstr("\"step\": " + steps + ","));
  EXPECT_THAT(Curve("out").back(), HasSubstr("\"lr\": 0.002,"));
}

TEST_F(OwnModelTest, ItMayBringItsOwnOptimizerWhichTakesTheJobsRate) {
  const auto train = [this](const std::string& model, const std::string& out, const Words& more) {
    Words words = Command("train", out, more);
    words[1] = "--model=" + model;
    words.insert(words.end(), {"--steps=20", "--rank-program", BuiltProgram("spirals")});
    return Try(words);
  };
  const auto final_loss = [this](const std::string& out) {
    return Json::parse(Text(out + "/summary.json"))["final_loss"].get<double>();
  };
  const Words sgd = {"--set=optimizer.type=SGD", "--set=optimizer.params.momentum=0.9"};
  ASSERT_TRUE(Ended(train("classifier-sgd", "own", {}), 0, {}));
  ASSERT_TRUE(Ended(train("classifier", "fused", sgd), 0, {}));
  EXPECT_NEAR(final_loss("own"), final_loss("fused"), 1e-5);
  EXPECT_TRUE(Ended(train("classifier-sgd", "both", {"--weight-decay=0.1"}), 2, {"remove one"}));
}

TEST_F(OwnModelTest, WhatTheProgramLacksOrWouldIgnoreIsRefused) {
  const auto train = [this](const std::string& data, const std::string& flag) {
    return Try({"train", "--rank-program", BuiltProgram("spirals"), "--model", "classifier",
                "--out", root_ / "out", "--data", data, flag});
  };
  EXPECT_TRUE(Ended(train("circles", "--steps=1"), 2, {"'circles'", "spirals, spirals-test"}));
  EXPECT_TRUE(Ended(train("spirals", "--seq-len=8"), 2, {"--seq-len is for the built-in models"}));
  EXPECT_FALSE(std::filesystem::exists(root_ / "out"));
}

}  // namespace
}  // namespace zerod
