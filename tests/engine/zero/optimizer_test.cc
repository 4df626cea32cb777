// Optimizers besides AdamW, and OneCycle's betas: against plain loops, in every layout, and through
// a save. tests/python/test_optimizers.py compares Muon with PyTorch's.

#include <torch/optim.h>

#include <cmath>
#include <unordered_map>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace optim = torch::optim;

constexpr const char* kLion =
    R"({"type": "Lion", "params": {"lr": 0.001, "betas": [0.8, 0.95], "weight_decay": 0.5}})";
constexpr const char* kAdagrad = R"({"type": "Adagrad", "params": {"lr": 0.05, "lr_decay": 0.25,
    "weight_decay": 0.01, "initial_accumulator_value": 1e-4, "eps": 1e-3}})";
constexpr const char* kLamb =
    R"({"type": "Lamb", "params": {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.1, "min_coeff": 0.1, "max_coeff": 0.3}})";
constexpr const char* kMuon =
    R"({"type": "Muon", "params": {"adam_lr": 0.002, "weight_decay": 0.1}})";
constexpr const char* k8Bit =
    R"({"type": "AdamW8bit", "params": {"lr": 0.01, "weight_decay": 0.1}})";
constexpr const char* kOneCycle = R"("scheduler": {"type": "OneCycle", "params": {
    "cycle_min_lr": 0.001, "cycle_max_lr": 0.003, "cycle_first_step_size": 2,
    "cycle_min_mom": 0.5, "cycle_max_mom": 0.9}})";

// As the paper has it.
class PlainLion : public optim::SGD {
 public:
  explicit PlainLion(Model& model) : SGD(model.parameters(), 0.001) {}

  at::Tensor step(LossClosure) override {
    const at::NoGradGuard no_grad;
    for (const at::Tensor& weight : param_groups()[0].params()) {
      at::Tensor& momentum = momenta_[weight.data_ptr()];
      if (!momentum.defined()) momentum = at::zeros_like(weight);
      weight.sub_(0.001 * ((0.8 * momentum + 0.2 * weight.grad()).sign() + 0.5 * weight));
      momentum = 0.95 * momentum + 0.05 * weight.grad();
    }
    return {};
  }

 private:
  std::unordered_map<void*, at::Tensor> momenta_;
};

// With DeepSpeed's bounds and bias correction.
class PlainLamb : public optim::SGD {
 public:
  explicit PlainLamb(Model& model) : SGD(model.parameters(), 0.02) {}

  at::Tensor step(LossClosure) override {
    const at::NoGradGuard no_grad;
    ++count_;
    const double lr = 0.02 * std::sqrt(1 - std::pow(0.999, count_)) / (1 - std::pow(0.9, count_));
    for (const at::Tensor& weight : param_groups()[0].params()) {
      auto& [first, second] = moments_[weight.data_ptr()];
      if (count_ == 1) first = second = at::zeros_like(weight);
      first = 0.9 * first + 0.1 * weight.grad();
      second = 0.999 * second + 0.001 * weight.grad().square();
      const at::Tensor direction = first / (second.sqrt() + 1e-4) + 0.1 * weight;
      weight.sub_(lr * (weight.norm() / direction.norm()).clamp(0.1, 0.3) * direction);
    }
    return {};
  }

 private:
  int count_ = 0;
  std::unordered_map<void*, std::pair<at::Tensor, at::Tensor>> moments_;
};

// kOneCycle's first five updates.
class CycledAdamW : public optim::AdamW {
 public:
  explicit CycledAdamW(Model& model)
      : AdamW(model.parameters(), optim::AdamWOptions().weight_decay(0.1)) {}

  at::Tensor step(LossClosure) override {
    auto& options = static_cast<optim::AdamWOptions&>(param_groups()[0].options());
    options.lr(std::array{0.001, 0.002, 0.003, 0.002, 0.001}.at(updates_));
    options.betas({std::array{0.5, 0.7, 0.5, 0.7, 0.9}.at(updates_++), 0.99});
    return AdamW::step();
  }

 private:
  size_t updates_ = 0;
};

template <typename Optimizer>
History PlainRun() {
  return TrainPlainly(Maker<Stack>(), {}, 5,
                      [](Model& model) { return std::make_unique<Optimizer>(model); });
}

TEST(Optimizer, LionFollowsItsDefinition) {
  RunOnGloo(2, [](const World& world) {
    ExpectSame(Train(world, Maker<Stack>(), {.stage = 2, .optimizer = kLion}, 5),
               PlainRun<PlainLion>(), 1e-5);
  });
}

TEST(Optimizer, LambFollowsItsDefinition) {
  RunOnRanks(3, [](const World& world) {
    ExpectSame(Train(world, Maker<Stack>(), {.stage = 3, .optimizer = kLamb}, 5),
               PlainRun<PlainLamb>(), 1e-5);
  });
}

TEST(Optimizer, MomentsOf8BitsFollowAdamWsWithoutBiasAndTakeItsCheckpoints) {
  const TempDir dir;
  RunOnGloo(1, [&](const World& world) {
    // At a rate of 0, both see the same gradients. In each step, the second moment falls by 0.1%.
    const auto run = [&](const std::string& type) {
      const Settings settings{.stage = 1,
                              .offload_optimizer = true,
                              .micro_batches = 1,
                              .optimizer = R"({"params": {"lr": 0}, "type": ")" + type + R"("})"};
      Engine engine(Maker<Stack>()(), world, settings.Json());
      if (type == "AdamW") {
        Train(engine, 5);
        engine.SaveCheckpoint(dir.path());
      }
      engine.LoadCheckpoint(dir.path());
      const at::Tensor weight = engine.module().named_parameters()["b.up.weight"];
      const at::Tensor first = engine.GetOptimizerState(weight, "exp_avg");
      for (int step = 0; step < 500; ++step) {
        engine.Backward(engine.Forward(MakeBatch(0, 0).x, 0).sum() * 0);
        engine.Step();
      }
      return std::tuple(first, engine.GetOptimizerState(weight, "exp_avg_sq"),
                        engine.memory().offloaded_bytes);
    };
    const auto [first, second, bytes] = run("AdamW");
    const auto [small_first, small_second, small_bytes] = run("AdamW8bit");
    EXPECT_TRUE(at::allclose(small_first, first, 0.13, first.abs().max().item<double>() * 0x1p-15));
    EXPECT_NEAR((small_second / second).mean().item<double>(), 1, 0.05);
    EXPECT_EQ(small_bytes * 16, bytes * (4 + 4 + 2 + 1.0 / 32));
  });
}

TEST(Optimizer, AdagradMatchesLibTorchs) {
  RunOnGloo(2, [](const World& world) {
    const History expected = TrainPlainly(Maker<Stack>(), {}, 5, [](Model& model) {
      return std::make_unique<optim::Adagrad>(model.parameters(),
                                              optim::AdagradOptions(0.05)
                                                  .lr_decay(0.25)
                                                  .weight_decay(0.01)
                                                  .initial_accumulator_value(1e-4)
                                                  .eps(1e-3));
    });
    ExpectSame(Train(world, Maker<Stack>(), {.stage = 2, .optimizer = kAdagrad}, 5), expected,
               1e-5);
  });
}

TEST(Optimizer, OneCycleMovesTheBetasOfTheFusedOneAndOfTheUsers) {
  RunOnGloo(2, [](const World& world) {
    const History expected = PlainRun<CycledAdamW>();
    Settings settings{.stage = 2, .more = kOneCycle};
    ExpectSame(Train(world, Maker<Stack>(), settings, 5), expected, 1e-5);
    settings.optimizer = "";
    Engine engine(Maker<Stack>()(), world, settings.Json(), {.optimizer = [](const auto& groups) {
                    return std::make_unique<optim::AdamW>(groups,
                                                          optim::AdamWOptions().weight_decay(0.1));
                  }});
    ExpectSame(Train(engine, 5), expected, 1e-5);
  });
}

TEST(Optimizer, EachHasTheSameBitsInEveryLayoutAndAfterASave) {
  for (const char* optimizer : {kLion, kAdagrad, kLamb, kMuon, k8Bit}) {
    const Settings base{
        .precision = kBf16, .reproducible = true, .optimizer = optimizer, .more = kOneCycle};
    const TempDir dir;
    RunOnGloo(2, [&](const World& world) {
      Engine engine(Maker<Stack>()(), world, base.Json());
      Train(engine, 2);
      engine.SaveCheckpoint(dir.path());
    });
    RunOnGloo(3, [&](const World& world) {
      Engine whole(Maker<Stack>()(), World::FromEnvironment(), base.Json());
      Train(whole, 2);
      const History expected = Train(whole, 2);
      for (const Settings& settings : EveryLayout(base)) {
        SCOPED_TRACE(settings);
        Engine engine(Maker<Stack>()(), world, settings.Json());
        EXPECT_EQ(engine.LoadCheckpoint(dir.path()).step, 2);
        ExpectSame(Train(engine, 2), expected, 0);
      }
    });
  }
}

TEST(Optimizer, LionOnlyDecaysAWeightWhoseGradientIsZero) {
  RunOnGloo(1, [](const World& world) {
    Engine engine(Maker<Stack>()(), world, Settings{.micro_batches = 1, .optimizer = kLion}.Json());
    History before{.weights = Weights(engine)};
    engine.Backward(engine.Forward(MakeBatch(0, 0).x, 0).sum() * 0);
    engine.Step();
    for (auto& [name, weight] : before.weights) weight = weight * (1 - 0.001 * 0.5);
    ExpectSame({.weights = Weights(engine)}, before, 1e-7);
  });
}

}  // namespace
}  // namespace zerod
