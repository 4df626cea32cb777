// The engine's side of checkpoints. The files' own tests are in tests/storage/.

#include <sys/resource.h>
#include <torch/nn/utils/convert_parameters.h>
#include <torch/optim.h>

#include <csignal>
#include <fstream>
#include <set>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
namespace nn = torch::nn;
using testing::ElementsAre;
using testing::HasSubstr;

class EngineCheckpoint : public testing::Test {
 protected:
  // Runs `body` with a new folder on each transport.
  static void Run(int size, const std::function<void(const World&, const fs::path&)>& body) {
    for (const auto run : {RunOnGloo, RunOnLateTransport}) {
      const TempDir dir;
      run(size, [&](const World& world) { body(world, dir / "checkpoints"); });
    }
  }
};

// The same class of model with other initial values.
template <typename M, typename... Args>
std::shared_ptr<Model> Other(Args... args) {
  at::manual_seed(1234);
  return std::make_shared<M>(args...);
}

History WeightsAndMoments(Engine<Model>& engine) {
  History state{.weights = Weights(engine)};
  for (const auto& item : engine.module().named_parameters()) {
    for (const char* key : {"exp_avg", "exp_avg_sq"}) {
      state.weights[item.key() + key] = engine.GetOptimizerState(item.value(), key);
    }
  }
  return state;
}

// 1,003 parameters.
struct Uneven : Model {
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    return down->forward(up->forward(x).tanh()) * gains.mean();
  }
  std::shared_ptr<Unit<LinearImpl>> up = register_module("up", MakeUnit<LinearImpl>(kWidth, 23));
  std::shared_ptr<Unit<LinearImpl>> down =
      register_module("down", MakeUnit<LinearImpl>(23, kWidth));
  at::Tensor gains = register_parameter("gains", at::rand(40));
};

TEST_F(EngineCheckpoint, AnyRanksAndLayoutLoadItBitForBitAndGoOn) {
  const Settings base{.precision = kBf16, .micro_batches = 12, .reproducible = true};
  const TempDir dir;
  RunOnRanks(4, [&](const World& world) {
    for (Settings settings = base; const int stage : {0, 3}) {
      settings.stage = stage;
      Engine engine(Maker<Uneven>()(), world, settings.Json());
      Train(engine, 5);
      engine.SaveCheckpoint(dir.path(), {.tag = std::to_string(stage)});
    }
  });
  for (const int size : {1, 3, 6}) {
    RunOnRanks(size, [&](const World& world) {
      Engine whole(Maker<Uneven>()(), World::FromEnvironment(), base.Json());
      EXPECT_EQ(nn::utils::parameters_to_vector(whole.module().parameters()).numel(), 1003);
      Train(whole, 5);
      const History saved = WeightsAndMoments(whole);
      const History next = Train(whole, 1);
      for (const Settings& settings : EveryLayout(base)) {
        if (size == 6 && settings.offload_optimizer) continue;
        SCOPED_TRACE(settings);
        Engine engine(Other<Uneven>(), world, settings.Json());
        EXPECT_EQ(engine.LoadCheckpoint(dir.path(), {.tag = settings.stage % 2 ? "0" : "3"}).step,
                  5);
        ExpectSame(WeightsAndMoments(engine), saved, 0);
        ExpectSame(Train(engine, 1), next, 0);
      }
    });
  }
}

// Has a buffer that training changes, and an FP8 history.
struct Stateful : Stack {
  Stateful() : Stack(0.2) {}
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    calls += 1;
    return Stack::forward(fp8(x), micro_batch);
  }
  Fp8Linear fp8 = register_module("fp8", Fp8Linear(kWidth, kWidth));
  at::Tensor calls = register_buffer("calls", at::zeros({}, at::kLong));
};

TEST_F(EngineCheckpoint, ASaveInTheMiddleOfALossScaleWindowChangesNoLaterBit) {
  const Settings settings{
      .stage = 3,
      .precision = R"("fp16": {"enabled": true, "initial_scale_power": 8, "loss_scale_window": 4})",
      .reproducible = true,
      .more = R"("scheduler": {"type": "WarmupCosineLR",
                               "params": {"warmup_num_steps": 4, "total_num_steps": 20}})"};
  Run(2, [&](const World& world, const fs::path& dir) {
    Engine engine(Maker<Stateful>()(), world, settings.Json());
    for (int step = 1; step <= 5; ++step) {
      RunMicroSteps(engine);
      const at::Tensor parameter = engine.module().parameters()[0];
      if (step == 2 || step == 3) engine.SetGradient(parameter, at::full(parameter.sizes(), NAN));
      engine.Step();
    }
    const std::string bytes("row\0\xff", 5);
    EXPECT_EQ(engine.SaveCheckpoint(dir, {.user_state = bytes}), dir / "step-5");

    Engine resumed(Other<Stateful>(), world, settings.Json());
    EXPECT_EQ(resumed.LoadCheckpoint(dir).user_state, bytes);
    EXPECT_EQ(resumed.skipped_steps(), 2);
    EXPECT_EQ(resumed.loss_scale(), 128);
    EXPECT_EQ(resumed.module().named_buffers()["calls"].item<int64_t>(), 10);
    for (int step = 0; step < 10; ++step) {
      ExpectSame(Train(resumed, 1), Train(engine, 1), 0);
      EXPECT_EQ(resumed.loss_scale(), engine.loss_scale());
    }
    EXPECT_GT(engine.loss_scale(), 128);

    // A scale is of no use in another precision, in either direction.
    Engine bf16(Other<Stateful>(), world, Settings{.precision = kBf16}.Json());
    bf16.LoadCheckpoint(dir);
    EXPECT_EQ(bf16.loss_scale(), 1);
    bf16.SaveCheckpoint(dir);
    resumed.LoadCheckpoint(dir);
    EXPECT_EQ(resumed.loss_scale(), 256);
  });
}

struct PartlyFrozen : Stack {
  PartlyFrozen() {
    for (const at::Tensor& parameter : blocks[1]->parameters()) parameter.set_requires_grad(false);
  }
};

TEST_F(EngineCheckpoint, AFrozenLayerKeepsItsBitsAndHasNoOptimizerMemory) {
  Run(2, [](const World& world, const fs::path& dir) {
    const std::string config = Settings{.stage = 3}.Json();
    Engine engine(Maker<PartlyFrozen>()(), world, config);
    // The layer takes 1792 elements with its padding: half of them, in three fp32 tensors.
    EXPECT_EQ(Engine(Maker<Stack>()(), world, config).memory().device_bytes -
                  engine.memory().device_bytes,
              1792 / 2 * 3 * 4);
    Train(engine, 2);
    engine.SaveCheckpoint(dir);

    Engine resumed(Other<PartlyFrozen>(), world, config);
    resumed.LoadCheckpoint(dir);
    const History history = Train(resumed, 2);
    ExpectSame(history, Train(engine, 2), 0);
    EXPECT_TRUE(Near(history.weights.at("b.up.weight"),
                     Maker<Stack>()()->named_parameters()["b.up.weight"], 0));
  });
}

template <typename Optimizer, typename Options>
void ExpectUsersStateToSurvive(const World& world, const fs::path& dir, const Options& options) {
  const auto make = [&](const std::shared_ptr<Model>& model, int stage) {
    return Engine(model, world,
                  Settings{.stage = stage, .reproducible = true, .optimizer = ""}.Json(),
                  {.optimizer = [&](const auto& groups) {
                    return std::make_unique<Optimizer>(groups, options);
                  }});
  };
  Engine engine = make(Maker<Stack>()(), 3);
  engine.SaveCheckpoint(dir, {.tag = "fresh"});
  const History first = Train(engine, 2);
  engine.SaveCheckpoint(dir);
  Engine resumed = make(Other<Stack>(), 0);
  resumed.LoadCheckpoint(dir);
  ExpectSame(Train(resumed, 2), Train(engine, 2), 0);
  resumed.LoadCheckpoint(dir, {.tag = "fresh"});
  ExpectSame(Train(resumed, 2), first, 0);
}

TEST_F(EngineCheckpoint, HoldsTheStateOfTheUsersOptimizer) {
  namespace optim = torch::optim;
  Run(2, [](const World& world, const fs::path& dir) {
    ExpectUsersStateToSurvive<optim::Adam>(world, dir, optim::AdamOptions(0.01).amsgrad(true));
    ExpectUsersStateToSurvive<optim::Adagrad>(
        world, dir, optim::AdagradOptions(0.01).lr_decay(0.5).initial_accumulator_value(0.1));
    ExpectUsersStateToSurvive<optim::SGD>(world, dir, optim::SGDOptions(0.1));
    ExpectUsersStateToSurvive<optim::SGD>(world, dir, optim::SGDOptions(0.1).momentum(0.9));

    Engine adam(Other<Stack>(), world, Settings().Json());
    EXPECT_TRUE(Throws([&] { adam.LoadCheckpoint(dir); },
                       {"{momentum_buffer}", "{exp_avg, exp_avg_sq}", "weights_only"}));
  });
}

struct Extended : Stack {
  at::Tensor extra = register_parameter("extra", at::ones(2));
};

TEST_F(EngineCheckpoint, LoadsWeightsOnlyAndMatchesNamesStrictlyOrLeniently) {
  Run(2, [](const World& world, const fs::path& dir) {
    Engine source(Maker<Stateful>()(), world, Settings{.stage = 2}.Json());
    const History saved = Train(source, 2);
    source.SaveCheckpoint(dir);

    Engine engine(Other<Extended>(), world, Settings{.stage = 3}.Json());
    const History before = WeightsAndMoments(engine);
    EXPECT_TRUE(
        Throws([&] { engine.LoadCheckpoint(dir); }, {"module: extra", "fp8.weight", "strict"}));
    ExpectSame(WeightsAndMoments(engine), before, 0);

    const LoadResult result = engine.LoadCheckpoint(dir, {.weights_only = true, .strict = false});
    EXPECT_THAT(result.missing, ElementsAre("extra"));
    EXPECT_THAT(result.unexpected, testing::UnorderedElementsAre("fp8.weight", "fp8.bias",
                                                                 "fp8.amax_history", "calls"));
    EXPECT_EQ(engine.steps(), 0);
    for (const auto& [name, value] : WeightsAndMoments(engine).weights) {
      EXPECT_TRUE(Near(value, (saved.weights.contains(name) ? saved : before).weights.at(name), 0));
    }

    Engine frozen(Other<Stateful>(), world, Settings{.stage = 3, .optimizer = ""}.Json());
    frozen.LoadCheckpoint(dir);
    ExpectSame({.weights = Weights(frozen)}, {.weights = saved.weights}, 0);

    Engine(nn::Linear(3, 4), world, "{}").SaveCheckpoint(dir);
    EXPECT_TRUE(Throws([&] { Engine(nn::Linear(4, 3), world, "{}").LoadCheckpoint(dir); },
                       {"weight has shape [3, 4] in the module, but [4, 3]"}));
  });
}

void Damage(const World& world, const fs::path& checkpoint) {
  if (world.is_global_zero()) {
    std::set<fs::path> shards;
    for (const auto& file : fs::directory_iterator(checkpoint)) {
      if (file.path().extension() == ".safetensors") shards.insert(file);
    }
    std::fstream(*shards.rbegin(), std::ios::in | std::ios::out).seekp(-4, std::ios::end) << "oops";
  }
  world.Barrier();
}

TEST_F(EngineCheckpoint, TheLatestGoodOneIsTakenAndADamagedOneChangesNothing) {
  Run(2, [](const World& world, const fs::path& dir) {
    Engine engine(Maker<Stack>()(), world, Settings{.stage = 3}.Json());
    EXPECT_THROW(engine.LoadCheckpoint(dir), NoCheckpointError);
    const History first = Train(engine, 1);
    engine.SaveCheckpoint(dir, {.tag = "z"});
    Train(engine, 1);
    engine.SaveCheckpoint(dir, {.tag = "a"});
    EXPECT_EQ(engine.LoadCheckpoint(dir).tag, "a");
    EXPECT_THROW(engine.LoadCheckpoint(dir, {.tag = "b"}), NoCheckpointError);
    EXPECT_TRUE(Throws([&] { engine.SaveCheckpoint(dir, {.tag = "../up"}); },
                       {"cannot name a checkpoint"}));

    Damage(world, dir / "a");
    const LoadResult result = engine.LoadCheckpoint(dir);
    EXPECT_EQ(result.tag, "z");
    EXPECT_THAT(result.damaged, ElementsAre(HasSubstr("checksum")));
    ExpectSame({.weights = Weights(engine)}, {.weights = first.weights}, 0);

    Train(engine, 1);
    const History before = WeightsAndMoments(engine);
    Damage(world, dir / "z");
    EXPECT_THROW(engine.LoadCheckpoint(dir), DamagedCheckpointError);
    ExpectSame(WeightsAndMoments(engine), before, 0);
  });
}

TEST_F(EngineCheckpoint, TrainingDuringASaveDoesNotChangeIt) {
  Run(2, [](const World& world, const fs::path& dir) {
    for (const std::optional<int64_t> limit : {std::optional<int64_t>(), {0}}) {
      Engine engine(Maker<Stack>()(), world, Settings{.stage = 2}.Json());
      Train(engine, 1);
      const History saved = WeightsAndMoments(engine);
      engine.StartSave(dir, {.max_copy_bytes = limit});
      for (const at::Tensor& parameter : engine.module().parameters()) parameter.data().zero_();
      EXPECT_TRUE(!limit || engine.SaveIsWritten());
      EXPECT_TRUE(Throws([&] { engine.StartSave(dir); }, {"FinishSave()"}));
      do {
        Train(engine, 1);
      } while (!engine.SaveIsWritten());
      engine.FinishSave();
      EXPECT_EQ(engine.LoadCheckpoint(dir).step, 1);
      ExpectSame(WeightsAndMoments(engine), saved, 0);

      RunMicroSteps(engine);
      EXPECT_TRUE(Throws([&] { engine.SaveCheckpoint(dir); }, {"only between steps"}));
    }
  });
}

TEST_F(EngineCheckpoint, ASaveThatFailsOnOneRankFailsOnAllAndTrainingGoesOn) {
  Run(2, [](const World& world, const fs::path& dir) {
    Engine engine(Maker<Stack>()(), world, Settings{.stage = 2}.Json());
    engine.SaveCheckpoint(dir);
    Train(engine, 1);
    rlimit limit{world.rank() == 1 ? rlim_t{4096} : RLIM_INFINITY, RLIM_INFINITY};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    const auto failed = Throws([&] { engine.SaveCheckpoint(dir); }, {"cannot save", "rank 1"});
    limit.rlim_cur = RLIM_INFINITY;
    setrlimit(RLIMIT_FSIZE, &limit);
    EXPECT_TRUE(failed);
    EXPECT_EQ(std::distance(fs::directory_iterator(dir), {}), 1);
    Train(engine, 1);
    EXPECT_EQ(engine.LoadCheckpoint(dir).step, 0);
  });
}

}  // namespace
}  // namespace zerod
