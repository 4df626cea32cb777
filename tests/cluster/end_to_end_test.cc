// Two jobs on three workers, with the real rank and every call of the coordinator.

#include <gmock/gmock.h>

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "storage/safetensors.h"
#include "tests/cluster/cluster_fixture.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr char kTensor[] = "transformer.h.1.mlp.c_fc.weight";

std::vector<float> ReadTensor(const fs::path& path) {
  const File file = File::Open(path).value();
  const std::vector<StoredTensor> tensors = ReadSafetensorsHeader(file).value();
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name != kTensor) continue;
    std::vector<float> values(tensor.numel());
    EXPECT_TRUE(ReadFloats(file, tensor, 0, values).ok());
    return values;
  }
  throw std::runtime_error(path.native() + " lacks the tensor");
}

class EndToEndTest : public ClusterTest {
 protected:
  // With a constant learning rate, so that jobs of different lengths compare.
  Words Flags(Words flags) const {
    const std::string config = R"({"optimizer": {"type": "AdamW", "params": {"lr": 0.003}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100}})";
    flags.insert(flags.end(), {"--config", dir_.Write("laptop/config.json", config)});
    return flags;
  }

  void AwaitRunningOn(int workers) const {
    Await({"status", long_}, [workers](const Json& status) {
      return status["workers"] == workers && status["tokens_per_second"].is_number();
    });
  }

  void RunAShortJobBesideIt() const {
    const Words flags = Flags({"--steps", "6", "--eval-data", root_ / "squares.txt"});
    const std::string id = Submit("short", flags);
    const Json end = Report({"wait", id});
    EXPECT_EQ(end["state"], "succeeded");
    EXPECT_THAT(Do({"jobs"}), testing::ContainsRegex("succeeded +6/6.*\n.*the long one +running"));

    const fs::path here = dir_ / "laptop/short";
    Do({"fetch", id, "--out", here});
    Words alone = JobFlags("alone", flags);
    alone.insert(alone.begin(), "train");
    // `train` has a coordinator of its own, whatever the environment says of a cluster.
    EXPECT_TRUE(Ended(Try(alone), 0, {"Evaluation after step 6"}));
    EXPECT_EQ(ReadFile(here / "model/model.safetensors").value(),
              ReadFile(root_ / "alone/model/model.safetensors").value());
    for (const fs::path& out : {here, root_ / "alone"}) {
      const Json summary = Json::parse(ReadFile(out / "summary.json").value());
      EXPECT_EQ(summary["weights_hash"], end["weights_hash"]);
      EXPECT_EQ(summary["final_loss"], end["loss"]);
      EXPECT_NEAR(summary["eval_loss"], end["eval_loss"], 1e-6);
    }
    EXPECT_TRUE(Ended(Try({"fetch", id, "--out", here}), 2, {"exists", "--force"}));
    Do({"fetch", id, "logs", "model", "--out", here, "--force"});
    EXPECT_EQ(Do({"logs", id}), ReadFile(here / "logs/rank-0.log").value());
  }

  void LookAtIt() const {
    const Json status = Await({"status", long_}, [](const Json& now) {
      return now["ranks"].at(0)["collective"].is_string();
    });
    for (const char* key : {"loss", "lr", "grad_norm", "loss_scale", "seconds_left"}) {
      EXPECT_GT(status[key].get<double>(), 0) << key;
    }
    ASSERT_EQ(status["ranks"].size(), 2);
    for (const Json& rank : status["ranks"]) {
      EXPECT_GT(rank["memory_bytes"].get<double>(), 1 << 20);
      EXPECT_GT(rank["compute_seconds"].get<double>(), 0);
      EXPECT_GT(rank["wait_seconds"].get<double>(), 0);
    }
    EXPECT_TRUE(Ended(Try({"status", long_}, "viewer"), 0,
                      {"running on 2 workers", "tokens/s", " left", "grad norm", "MiB"}));
    EXPECT_THAT(Do({"workers"}), HasSubstr("busy"));
    EXPECT_THAT(Do({"logs", "--worker", status["ranks"][1]["worker"]}),
                HasSubstr("rank 1 of job " + long_));
  }

  // A learning rate of 0 freezes the weights, so a live tensor must equal a later checkpoint's.
  void ReadATensorInThreeWays() const {
    const Json moving = Report({"param", long_, kTensor});
    Do({"set", long_, "lr=0"});
    const Json still = Report({"param", long_, kTensor});
    EXPECT_EQ(still["shape"], Json({32, 128}));
    const fs::path file = dir_ / "laptop/tensor.safetensors";
    Do({"param", long_, kTensor, "--out", file});
    EXPECT_THAT(Do({"save", long_}), HasSubstr("Saved step"));
    const std::string tag = Report({"checkpoints", long_, "export"})["tag"];
    Do({"fetch", long_, "exports/" + tag, "--out", dir_ / "laptop"});
    const std::vector<float> saved =
        ReadTensor(dir_ / "laptop/exports" / tag / "model.safetensors");
    EXPECT_EQ(still["values"].get<std::vector<float>>(), saved);
    EXPECT_EQ(ReadTensor(file), saved);

    Do({"set", long_, "lr=0.001"});
    EXPECT_NE(Report({"param", long_, kTensor})["values"], still["values"]);
    EXPECT_LT(moving["step"], still["step"]);
    EXPECT_TRUE(Ended(Try({"param", long_, "no.such.weight"}), 2, {"no.such.weight"}));
  }

  void DeleteItsOldestCheckpoint() const {
    const Json before = Report({"checkpoints", long_});
    ASSERT_GE(before.size(), 2);
    EXPECT_TRUE(Ended(Try({"checkpoints", long_, "delete", before.back()["tag"]}), 2));
    Do({"checkpoints", long_, "delete", before[0]["tag"]});
    EXPECT_FALSE(fs::exists(before[0]["path"].get<std::string>()));
    EXPECT_EQ(Report({"checkpoints", long_}).size(), before.size() - 1);
  }

  std::string long_;  // It runs until it is cancelled, on a machine of any speed.
};

TEST_F(EndToEndTest, TwoJobsShareThreeWorkersAndAreSteeredFromAfar) {
  StartServer();
  for (const char* name : {"a", "b", "c"}) StartWorker(name, "zerod-rank");
  long_ =
      Submit("long", Flags({"--steps", "10000000", "--workers", "2", "--name", "the long one"}));
  AwaitRunningOn(2);
  RunAShortJobBesideIt();
  LookAtIt();
  ReadATensorInThreeWays();

  Do({"resize", long_, "3", "--min-workers", "2"});
  AwaitRunningOn(3);
  EXPECT_THAT(Do({"drain", "b"}), HasSubstr("b has left"));
  EXPECT_EQ(workers_.find("b")->second->Wait().exit_code, 0);
  AwaitRunningOn(2);

  EXPECT_THAT(Do({"pause", long_}), HasSubstr("is paused after step"));
  const int64_t paused = Report({"status", long_})["step"];
  for (const Json& worker : Report({"workers"})) EXPECT_EQ(worker["state"], "free");
  DeleteItsOldestCheckpoint();

  // A job from its checkpoint has the changed learning rate too, and so takes the same steps.
  const std::string last = std::to_string(paused + 3);
  const std::string fork = Submit("fork", Flags({"--steps", last, "--from-checkpoint", long_}));
  const std::vector<Json> forked = Watched(Do({"watch", fork, "--history", "--json"}), "step");
  ASSERT_EQ(forked.size(), 3);
  Do({"resume", long_});
  Do({"wait", long_, "--step", last});
  Do({"cancel", long_});

  const ProcessResult history = Try({"watch", long_, "--history", "--json"}, "viewer");
  EXPECT_EQ(history.exit_code, 1);
  const std::vector<Json> steps = Watched(history.out, "step");
  for (size_t i = 0; i < steps.size(); ++i) ASSERT_EQ(steps[i]["step"], i + 1);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(forked[i]["lr"], 0.001);
    EXPECT_EQ(forked[i]["loss"], steps.at(paused + i)["loss"]);
  }
  const Json end = Watched(history.out, "status").back();
  EXPECT_EQ(end["state"], "cancelled");
  EXPECT_EQ(end["recoveries"], 0);
}

}  // namespace
}  // namespace zerod
