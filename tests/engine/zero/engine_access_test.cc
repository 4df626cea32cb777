// Reading and changing what is sharded, and overflows forced in that way.

#include <torch/optim.h>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

at::Tensor Named(Engine<Model>& engine, const char* name = "b.up.weight") {
  return engine.module().named_parameters()[name];
}

at::Tensor Pattern(const at::Tensor& like) {
  return (at::arange(like.numel(), at::kFloat) / 7).cos().view(like.sizes());
}

TEST(EngineAccess, GivesThePlainLoopsGradientsAndMoments) {
  RunOnRanks(3, [](const World& world) {
    const std::shared_ptr<Model> plain = Maker<Stack>()();
    for (int number = 0; number < 4; ++number) {
      (Loss(plain->forward(MakeBatch(0, number).x, 0), MakeBatch(0, number).y) / 4).backward();
    }
    for (const Settings& settings : EveryLayout({.clipping = 0})) {
      SCOPED_TRACE(settings);
      Engine engine(Maker<Stack>()(), world, settings.Json());
      RunMicroSteps(engine);
      for (const auto& item : plain->named_parameters()) {
        const at::Tensor parameter = Named(engine, item.key().c_str());
        EXPECT_TRUE(Near(engine.GetParameter(parameter), item.value(), 0));
        EXPECT_TRUE(Near(engine.GetGradient(parameter), item.value().grad(), 1e-6));
      }
      engine.Step();
      const at::Tensor gradient = plain->named_parameters()["b.up.weight"].grad();
      EXPECT_TRUE(Near(engine.GetOptimizerState(Named(engine), "exp_avg") * 10, gradient, 1e-6));
      EXPECT_TRUE(Near((engine.GetOptimizerState(Named(engine), "exp_avg_sq") * 1000).sqrt(),
                       gradient.abs(), 1e-6));
    }
  });
}

TEST(EngineAccess, WhatIsSetIsWhatTheNextUpdateUses) {
  const auto users_sgd = [](const auto& groups) {
    return std::make_unique<torch::optim::SGD>(groups,
                                               torch::optim::SGDOptions(0.5).momentum(0.25));
  };
  RunOnRanks(2, [&](const World& world) {
    for (const bool users : {false, true}) {
      const char* fused = R"({"type": "SGD", "params": {"lr": 0.5, "momentum": 0.25}})";
      for (const Settings& settings :
           EveryLayout({.precision = kFp16, .clipping = 0, .optimizer = users ? "" : fused})) {
        SCOPED_TRACE(settings);
        Engine engine(Maker<Stack>()(), world, settings.Json(),
                      {.optimizer = users ? OptimizerFactory(users_sgd) : nullptr});
        Train(engine, 1);
        const at::Tensor parameter = Named(engine);
        const at::Tensor value = Pattern(parameter);
        RunMicroSteps(engine);
        engine.SetParameter(parameter, value + world.rank());
        engine.SetGradient(parameter, value.flip(0));
        engine.SetOptimizerState(parameter, "momentum_buffer", value.flip(1));
        EXPECT_TRUE(Near(engine.GetParameter(parameter), value, 0));
        EXPECT_TRUE(Near(engine.GetGradient(parameter), value.flip(0), 0));
        EXPECT_TRUE(Near(engine.GetOptimizerState(parameter, "momentum_buffer"), value.flip(1), 0));
        {
          const GatherScope gathered(engine, {parameter});
          EXPECT_TRUE(Near(parameter, value.to(at::kHalf), 0));
        }
        engine.Step();
        const at::Tensor updated = engine.GetParameter(parameter);
        EXPECT_TRUE(Near(updated, value - 0.5 * (0.25 * value.flip(1) + value.flip(0)), 1e-6));

        const at::Tensor part = at::empty(500);
        engine.ReadParameter(parameter, 100, part);
        EXPECT_TRUE(Near(part, updated.flatten().narrow(0, 100, 500), 0));
        EXPECT_TRUE(Throws([&] { engine.GetOptimizerState(parameter, "exp_avg"); }, {"'exp_avg'"}));
      }
    }
  });
}

TEST(EngineAccess, AGatherScopeWritesRankZerosChangesAndKeepsTheRestsBits) {
  RunOnRanks(2, [](const World& world) {
    for (const Settings& settings : EveryLayout({.precision = kBf16})) {
      SCOPED_TRACE(settings);
      Engine engine(Maker<Stack>()(), world, settings.Json());
      const at::Tensor parameter = Named(engine);
      const at::Tensor expected = engine.GetParameter(parameter);
      {
        const GatherScope gathered(engine, engine.module().parameters(),
                                   GatherScope::Access::kWrite);
        const torch::NoGradGuard no_grad;
        parameter.select(1, 0).fill_(5 + world.rank());
      }
      expected.select(1, 0).fill_(5);
      EXPECT_TRUE(Near(engine.GetParameter(parameter), expected, 0));
      EXPECT_EQ(parameter.storage().nbytes() == 0, settings.stage == 3);
      EXPECT_EQ(parameter.sizes(), expected.sizes());

      // The weights follow an update that is made inside a scope.
      const GatherScope gathered(engine, {parameter});
      EXPECT_TRUE(Near(parameter, expected.to(at::kBFloat16), 0));
      const History history = Train(engine, 1);
      EXPECT_TRUE(Near(parameter, history.weights.at("b.up.weight").to(at::kBFloat16), 0));
    }
  });
}

// One step, whose gradient is `value` in one element, on rank 1 only.
StepResult StepWith(Engine<Model>& engine, float value) {
  RunMicroSteps(engine);
  const at::Tensor gradient = at::zeros(Named(engine).sizes());
  if (engine.world().rank() == 1) gradient[0][0] = value;
  engine.SetGradient(Named(engine), gradient);
  return engine.Step().value();
}

std::vector<double> ScalesAfter(Engine<Model>& engine, const std::vector<float>& gradients) {
  std::vector<double> scales;
  for (const float value : gradients) {
    EXPECT_EQ(StepWith(engine, value).skipped, value != 0);
    scales.push_back(engine.loss_scale());
  }
  return scales;
}

TEST(EngineAccess, SetGradientsMoveTheLossScaleAsInDeepSpeed) {
  using Scales = std::vector<double>;
  constexpr float kInf = INFINITY;
  RunOnRanks(2, [&](const World& world) {
    for (Settings settings : EveryLayout()) {
      SCOPED_TRACE(settings);
      const auto make = [&](const std::string& keys) {
        settings.precision =
            R"("fp16": {"enabled": true, "initial_scale_power": 8, "loss_scale_window": 2)" + keys +
            "}";
        return Engine(Maker<Stack>()(), world, settings.Json());
      };
      Engine engine = make("");
      EXPECT_EQ(ScalesAfter(engine, {0, 0, 0, 0, 0}), (Scales{256, 256, 512, 512, 1024}));

      engine = make(R"(, "hysteresis": 1)");
      EXPECT_EQ(ScalesAfter(engine, {kInf, -kInf, NAN, kInf, -kInf, NAN, kInf, NAN}),
                (Scales{128, 64, 32, 16, 8, 4, 2, 1}));
      EXPECT_EQ(engine.skipped_steps(), 8);
      EXPECT_TRUE(Throws([&] { StepWith(engine, kInf); }, {"rank 1", "b.up.weight"}));

      engine = make(R"(, "hysteresis": 1)");
      EXPECT_EQ(ScalesAfter(engine, {kInf, NAN, 0, 0, 0, kInf}),
                (Scales{128, 64, 64, 64, 128, 64}));

      engine = make(R"(, "hysteresis": 2)");
      EXPECT_EQ(ScalesAfter(engine, {kInf, 0, kInf}), (Scales{256, 256, 128}));
      engine = make(R"(, "hysteresis": 2, "consecutive_hysteresis": true)");
      EXPECT_EQ(ScalesAfter(engine, {kInf, 0, kInf, kInf}), (Scales{256, 256, 256, 128}));
    }
  });
}

TEST(EngineAccess, ASkippedStepLeavesWeightsMomentsAndAdamsCountAlone) {
  RunOnRanks(2, [](const World& world) {
    for (const Settings& settings : EveryLayout({.precision = kBf16})) {
      SCOPED_TRACE(settings);
      const auto run = [&](const std::vector<float>& gradients) {
        Engine engine(Maker<Stack>()(), world, settings.Json());
        for (const float value : gradients) {
          RunMicroSteps(engine);
          for (const at::Tensor& parameter : engine.module().parameters()) {
            engine.SetGradient(parameter, Pattern(parameter) * value);
          }
          engine.Step();
        }
        return History{.weights = Weights(engine)};
      };
      ExpectSame(run({1, INFINITY, NAN, -2}), run({1, -2}), 0);
    }
  });
}

TEST(EngineAccess, AGradientThatIsMendedBeforeTheStepIsApplied) {
  RunOnRanks(2, [](const World& world) {
    Engine engine(Maker<Stack>()(), world, Settings{.stage = 2}.Json());
    RunMicroSteps(engine);
    engine.SetGradient(Named(engine), Pattern(Named(engine)) * NAN);
    engine.SetGradient(Named(engine), engine.GetGradient(Named(engine)).nan_to_num());
    EXPECT_FALSE(engine.Step().value().skipped);
  });
}

}  // namespace
}  // namespace zerod
