// What a rank holds, as the allocator and the kernel count it.

#include <malloc.h>

#include <fstream>
#include <random>

#include "engine/comm/communicator.h"
#include "engine/device/tensor_heap.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

constexpr int64_t kSide = 512;
constexpr double kUnit = kSide * kSide;

struct Deep : Model {
  explicit Deep(int depth) {
    for (int i = 0; i < depth; ++i) {
      layers.push_back(register_module(
          std::to_string(i),
          MakeUnit<LinearImpl>(torch::nn::LinearOptions(kSide, kSide).bias(false))));
    }
  }
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    at::Tensor hidden = at::constant_pad_nd(x, {0, kSide - kWidth});
    for (const auto& layer : layers) hidden = layer->forward(hidden);
    return hidden.narrow(1, 0, kWidth);
  }
  std::vector<std::shared_ptr<Unit<LinearImpl>>> layers;
};

double AllocatedBytes() {
  const struct mallinfo2 info = mallinfo2();
  return static_cast<double>(info.uordblks + info.hblkhd);
}

double StatusBytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != key) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

// How far the resident memory rose above its start, at its highest.
double PeakGrowth(const std::function<void()>& function) {
  std::ofstream("/proc/self/clear_refs") << "5";
  const double before = StatusBytes("VmRSS:");
  function();
  return StatusBytes("VmHWM:") - before;
}

TEST(EngineMemory, BytesForEachParameterFollowTheStagesFormula) {
  for (const int size : {2, 4}) {
    RunOnGloo(size, [](const World& world) {
      const double w = world.size();
      const std::map<std::string, std::array<double, 4>> formulas = {
          {kBf16, {2 + 4 + 12, 2 + 4 + 12 / w, 2 + (4 + 12) / w, (4 + 12) / w}},
          {Settings().precision, {4 + 4 + 8, 4 + 4 + 8 / w, 4 + (4 + 8) / w, (4 + 4 + 8) / w}}};
      for (const auto& [precision, by_stage] : formulas) {
        for (const int stage : {0, 1, 2, 3}) {
          const Settings settings{.stage = stage, .precision = precision};
          SCOPED_TRACE(settings);
          const auto held = [&](int depth) {
            const double before = AllocatedBytes();
            Engine engine(Maker<Deep>(depth)(), world, settings.Json());
            RunMicroSteps(engine);
            engine.Step();
            return std::pair(AllocatedBytes() - before, engine.memory().device_bytes);
          };
          held(1);  // The libraries allocate on first use.
          const auto [shallow, shallow_reported] = held(4);
          const auto [deep, deep_reported] = held(12);
          EXPECT_NEAR((deep - shallow) / (8 * kUnit), by_stage[stage], 0.1);
          EXPECT_EQ((deep_reported - shallow_reported) / (8 * kUnit), by_stage[stage]);
          // On top of that: two units of weights, two of gradients, and one that is arriving.
          EXPECT_LE(deep, 12 * kUnit * by_stage[stage] + 5.25 * 4 * kUnit);
        }
      }
    });
  }
}

TEST(EngineMemory, OffloadMovesTheStateOffTheDevice) {
  RunOnRanks(2, [](const World& world) {
    for (const Settings& settings : EveryLayout({.precision = kBf16})) {
      if (settings.stage < 2) continue;
      const MemoryUse use = Engine(Maker<Deep>(2)(), world, settings.Json()).memory();
      const bool offloads = settings.offload_optimizer || settings.offload_param;
      const double weights = settings.stage == 2 ? 2 : offloads ? 1 : 0;
      const double offloaded =
          (settings.offload_optimizer ? 8 : 0) + (settings.offload_param ? 1 : 0);
      EXPECT_EQ((settings.on_disk ? use.disk_bytes : use.offloaded_bytes) / (2 * kUnit), offloaded)
          << settings;
      EXPECT_EQ(settings.on_disk ? use.offloaded_bytes : use.disk_bytes, 0) << settings;
      EXPECT_EQ(use.device_bytes / (2 * kUnit), 8 + weights - offloaded) << settings;
    }
  });
}

TEST(EngineMemory, APrefetchThatIsNotUsedGivesItsBufferBack) {
  RunOnRanks(2, [](const World& world) {
    const auto model = std::make_shared<Deep>(4);
    Engine engine(model, world, Settings{.stage = 3}.Json());
    const int64_t at_rest = engine.memory().device_bytes;
    engine.Run([&] { return model->layers[0]->forward(at::ones(kSide)); });
    const GatherScope gathered(engine, {model->layers[2]->weight, model->layers[3]->weight});
    EXPECT_EQ(engine.memory().device_bytes - at_rest, 2 * kUnit * 4);
  });
}

// A root as large as 65 of its blocks.
struct TopHeavy : Deep {
  TopHeavy() : Deep(2), table(register_parameter("table", at::randn({65 * kSide, kSide}))) {}
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    return Deep::forward(x, micro_batch) * table.narrow(1, micro_batch, kWidth).sin().mean(0);
  }
  at::Tensor table;
};

TEST(EngineMemory, AnOutsizeUnitIsGatheredOnceAMicroStepAndReducedInTiles) {
  RunOnGloo(2, [](const World& world) {
    const Settings settings{.stage = 3, .micro_batches = 2};
    Engine engine(Maker<TopHeavy>()(), world, settings.Json());
    ExpectSame(Train(engine, 1), TrainPlainly(Maker<TopHeavy>(), settings, 1), 1e-5);

    const int64_t before = world.communicator().progress().collectives;
    RunMicroSteps(engine);
    // Gathers: the root's, the first block's two, and the last block's one. Reductions: three
    // tiles, and the blocks. Then the ranks agree that no gradient came late.
    EXPECT_EQ(world.communicator().progress().collectives - before, (1 + 2 + 1) + (3 + 2) + 1);
  });
}

TEST(EngineMemory, ASteadyStepTakesNoNewBuffers) {
  RunOnRanks(2, [](const World& world) {
    for (const Settings& settings : EveryLayout()) {
      Engine engine(Maker<Stack>()(), world, settings.Json());
      Train(engine, 2);
      const MemoryUse before = engine.memory();
      Train(engine, 3);
      EXPECT_EQ(engine.memory().device_bytes, before.device_bytes) << settings;
      EXPECT_EQ(engine.memory().offloaded_bytes, before.offloaded_bytes) << settings;
    }
  });
}

TEST(TensorHeap, JoinsWhatWasFreedAndNeverLendsMemoryTwice) {
  RunProcesses(1, [](int) {
    InstallTensorHeap();
    const void* const start = at::empty(1 << 20).data_ptr();
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    std::vector<at::Tensor> held(20);
    for (int turn = 0; turn < 500; ++turn) {
      const auto slot = static_cast<int64_t>(random() % held.size());
      ASSERT_TRUE(!held[slot].defined() || (held[slot] == slot).all().item<bool>());
      held[slot] = at::full(static_cast<int64_t>(random() % 100000), slot, at::kFloat);
    }
    held.clear();
    EXPECT_EQ(at::empty(1 << 26).data_ptr(), start);
  });
}

TEST(TensorHeap, LetsGradientsComeAndGoWithTheSameBitsAndNoNewMemory) {
  RunOnRanks(2, [](const World& world) {
    const Settings settings{.stage = 3};
    const auto before = Train(world, Maker<Deep>(6), settings, 3);
    InstallTensorHeap();
    ExpectSame(Train(world, Maker<Deep>(6), settings, 3), before, 0);

    Engine engine(Maker<Deep>(6)(), world, settings.Json());
    EXPECT_EQ(engine.memory().device_bytes / (6 * kUnit), (4 + 8) / 2);
    Train(engine, 2);
    const void* const after_two = at::empty(1 << 26).data_ptr();
    Train(engine, 3);
    EXPECT_EQ(at::empty(1 << 26).data_ptr(), after_two);
  });
}

TEST(Construction, AShardedScopeNeverHoldsTheWholeModel) {
  RunOnGloo(4, [](const World& world) {
    mallopt(M_MMAP_THRESHOLD, 1 << 17);
    const std::string frozen = Settings{.stage = 3, .optimizer = ""}.Json();
    const auto build = [&](int depth) {
      std::optional<ShardedScope> sharded(world);
      const std::shared_ptr<Model> model = Maker<Deep>(depth)();
      sharded.reset();
      const Engine engine(model, world, frozen);
    };
    build(1);
    EXPECT_LE(PeakGrowth([&] { build(64); }), (64.0 / 4 + 3) * 4 * kUnit);
  });
}

TEST(Construction, AShardedScopeGivesTheModelThatRankZeroWouldHaveBuilt) {
  RunOnRanks(3, [](const World& world) {
    const ModelMaker sharded = [&] {
      at::manual_seed(7 + world.rank());
      const ShardedScope scope(world);
      auto model = std::make_shared<Stack>();
      const at::Tensor& weight = model->blocks[0]->up->weight;
      EXPECT_EQ(weight.storage().nbytes(), 0);
      EXPECT_EQ(weight.sizes(), at::IntArrayRef({33, kWidth}));
      EXPECT_TRUE(Throws([&] { weight.sum(); }, {"sharded"}));
      return model;
    };
    for (const Settings& settings : EveryLayout()) {
      ExpectSame(Train(world, sharded, settings, 2), TrainPlainly(Maker<Stack>(), {}, 2), 1e-5);
    }
  });
}

TEST(Construction, AnEmptyScopeSkipsParametersButNotBuffers) {
  RunOnGloo(1, [](const World&) {
    const at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
    const at::Tensor state = generator.get_state();
    {
      const EmptyScope empty;
      const torch::nn::Linear first_use(2, 2);
      EXPECT_LE(PeakGrowth([] { const torch::nn::Linear layer(4096, 4096); }), 4 << 20);
      EXPECT_TRUE(Near(at::empty(3).fill_(2), at::full(3, 2), 0));
    }
    EXPECT_TRUE(generator.get_state().equal(state));
    const torch::nn::Linear initialised(2, 2);
    EXPECT_FALSE(generator.get_state().equal(state));
  });
}

TEST(Construction, AnInitializerIsAskedOnlyForWhatTheRankOwns) {
  RunOnRanks(2, [](const World& world) {
    const auto source = Maker<Stack>()()->named_parameters();
    for (const Settings& settings : EveryLayout()) {
      const std::shared_ptr<Model> model = [&] {
        const ShardedScope sharded(world);
        const EmptyScope empty;
        return std::make_shared<Stack>();
      }();
      const at::Tensor asked = at::zeros({}, at::kLong);
      const Initializer initializer = [&](const std::string& name, int64_t offset,
                                          const at::Tensor& out) {
        out.copy_(source[name].flatten().narrow(0, offset, out.numel()));
        asked.add_(out.numel());
      };
      Engine engine(model, world, settings.Json(), {.initializer = initializer});
      ExpectSame(Train(engine, 2), TrainPlainly(Maker<Stack>(), {}, 2), 1e-5);

      world.AllReduce(asked);
      int64_t total = 0;
      for (const auto& item : source) total += item.value().numel();
      EXPECT_EQ(asked.item<int64_t>(), settings.stage == 0 ? 2 * total : total);
    }
  });
}

}  // namespace
}  // namespace zerod
