// Lion, Adagrad and OneCycle's betas: against plain loops, in every layout, and through a save.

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
  for (const char* optimizer : {kLion, kAdagrad}) {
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
