// Each mistake gets an error that names it, where there would be a crash or a wrong result.

#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <sstream>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

at::Tensor Input() { return MakeBatch(0, 0).x; }

TEST(EngineMisuse, AShardedParameterRefusesUseByName) {
  RunOnRanks(2, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    Engine<Model> engine(model, world, Settings{.stage = 3}.Json());
    EXPECT_TRUE(
        Throws([&] { model->blocks[1]->up->weight.sum(); }, {"b.up.weight", "GatherScope"}));
    EXPECT_TRUE(Throws([&] { model->forward(Input(), 0); }, {"in.", "Engine::Forward"}));
    // None of which harms the engine, nor does an exception inside a unit.
    EXPECT_TRUE(
        Throws([&] { engine.Run([&] { return model->blocks[0]->forward(at::ones({2, 3})); }); },
               {"cannot be multiplied"}));
    EXPECT_EQ(model->blocks[0]->up->weight.storage().nbytes(), 0);
    EXPECT_EQ(Train(engine, 2).losses.size(), 2);
  });
}

TEST(EngineMisuse, ATensorSmuggledOutOfAUnitFailsInBackward) {
  RunOnRanks(2, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    Engine<Model> engine(model, world, Settings{.stage = 3}.Json());
    at::Tensor smuggled;
    model->blocks[0]->Run([&] { smuggled = model->blocks[0]->up(Input().requires_grad_()); });
    EXPECT_TRUE(Throws([&] { engine.Backward(smuggled.sum()); },
                       {"sharded", "without being in its result"}));
    EXPECT_TRUE(Throws([&] { engine.Backward(smuggled.sum()); }, {"an earlier Backward() failed"}));
  });
}

TEST(EngineMisuse, ShardedMemoryCannotBeReachedThroughAViewOrBySaving) {
  RunOnRanks(2, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    Engine engine(model, world, Settings{.stage = 3}.Json());
    std::stringstream file;
    EXPECT_TRUE(Throws([&] { torch::save(model->blocks[1], file); }, {"sharded"}));
    at::Tensor view;
    {
      const GatherScope gathered(engine, model->parameters());
      view = model->blocks[1]->up->weight.detach();
      file = {};
      torch::save(model->blocks[1], file);
    }
    EXPECT_TRUE(Throws([&] { view.sum(); }, {"weights of b ", "clone what you keep"}));
    const auto loaded = std::make_shared<Residual>();
    torch::load(loaded, file);
    EXPECT_TRUE(Near(loaded->up->weight, engine.GetParameter(model->blocks[1]->up->weight), 0));
  });
}

// Uses the weight of a unit's ZeRO-3 linear before that unit runs.
struct Early : Model {
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    return last->forward(first->forward(x.matmul(last->weight)));
  }
  std::shared_ptr<Unit<Residual>> first = register_module("first", MakeUnit<Residual>());
  std::shared_ptr<Unit<LinearImpl>> last =
      register_module("last", MakeUnit<LinearImpl>(kWidth, kWidth));
};

TEST(EngineMisuse, AGradientInTwoPartsIsRightButNotCalledReproducible) {
  RunOnRanks(2, [](const World& world) {
    ExpectSame(Train(world, Maker<Early>(), {.stage = 2}, 2), TrainPlainly(Maker<Early>(), {}, 2),
               1e-5);
  });
  // Of several ranks, the slower might only see that the faster has left.
  RunOnRanks(1, [](const World& world) {
    EXPECT_TRUE(Throws([&] { Train(world, Maker<Early>(), {.stage = 2, .reproducible = true}, 1); },
                       {"last.weight", "cannot be reproducible"}));
  });
}

TEST(EngineMisuse, AUnitThatIsCalledAsItsBaseClassIsPointedOut) {
  RunOnRanks(1, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    Engine engine(model, world, Settings{.stage = 2}.Json());
    testing::internal::CaptureStderr();
    engine.Backward(engine.Run([&] { return model->blocks[0]->Residual::forward(Input()); }).sum());
    EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("its unit never ran"));
  });
}

TEST(EngineMisuse, CallsOutOfOrderAreRefused) {
  RunOnRanks(2, [](const World& world) {
    Engine engine(Maker<Stack>()(), world, Settings{.stage = 3}.Json());
    const at::Tensor parameter = engine.module().parameters()[0];
    const auto loss = [&] { return engine.Forward(Input(), 0).sum(); };
    EXPECT_TRUE(Throws([&] { engine.Step(); }, {"no Backward()"}));
    EXPECT_TRUE(Throws([&] { loss().backward(); }, {"outside its engine's Backward()"}));
    EXPECT_TRUE(Throws([&] { engine.Backward(engine.Forward(Input(), 0)); }, {"one number"}));
    EXPECT_TRUE(Throws([&] { engine.Backward(at::ones({})); }, {"does not depend"}));
    engine.Backward(loss(), 5);
    EXPECT_TRUE(Throws([&] { engine.GetGradient(parameter); }, {"has had 1 of its 2"}));
    EXPECT_TRUE(Throws([&] { engine.Backward(loss(), 6); }, {"step_targets"}));
    engine.Backward(loss(), 5);
    const at::Tensor stale = loss();
    EXPECT_TRUE(Throws([&] { engine.Backward(stale, 5); }, {"call Step()"}));
    EXPECT_TRUE(Throws([&] { engine.GetParameter(at::ones(2)); }, {"not a parameter"}));
    EXPECT_TRUE(Throws([&] { engine.SetParameter(parameter, at::ones(2)); }, {"in.weight", "[2]"}));
    EXPECT_FALSE(engine.Step().value().skipped);
    EXPECT_TRUE(Throws([&] { engine.Backward(stale); }, {"needed for gradient"}));
    world.Barrier();  // The other rank may still be gathering weights for that backward.
  });
}

TEST(EngineMisuse, RanksThatCountDifferentTargetsFindOut) {
  RunOnRanks(2, [](const World& world) {
    Engine engine(Maker<Stack>()(), world, Settings{.micro_batches = 2}.Json());
    engine.Backward(engine.Forward(Input(), 0).sum(), 5 + world.rank());
    EXPECT_TRUE(Throws([&] { engine.Step(); }, {"of 5 targets", "of 6 targets"}));
  });
}

TEST(EngineMisuse, ChangesBehindTheEnginesBackAreNoticed) {
  RunOnRanks(1, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    model->out->bias.set_requires_grad(false);
    Engine<Model> engine(model, world, Settings{.stage = 2, .precision = kBf16}.Json());
    model->out->bias.set_requires_grad(true);
    EXPECT_TRUE(Throws([&] { RunMicroSteps(engine); }, {"out.bias", "cannot be unfrozen"}));
    model->out->bias.set_requires_grad(false);

    const at::Tensor own = model->out->weight.data();
    model->out->weight.set_data(own.clone());
    EXPECT_TRUE(Throws([&] { RunMicroSteps(engine); }, {"out.weight", "other data"}));
    model->out->weight.set_data(own);

    EXPECT_TRUE(Throws(
        [&] {
          const GatherScope gathered(engine, {model->in->bias});
          model->in->bias.detach().zero_();
        },
        {"in.bias", "Access::kWrite"}));
    EXPECT_TRUE(Throws([&] { RunMicroSteps(engine); }, {"in.bias", "changed in place"}));
  });
}

TEST(EngineMisuse, AWrongSetUpIsRefusedBeforeTheModelIsTouched) {
  RunOnRanks(2, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    const auto refuses = [&](const Settings& settings, const EngineOptions& options,
                             std::string_view why) {
      return Throws([&] { Engine(model, world, settings.Json(), options); }, {why});
    };
    const OptimizerFactory sgd = [](const auto& groups) {
      return std::make_unique<torch::optim::SGD>(groups, 0.1);
    };
    EXPECT_TRUE(refuses({.stage = 3, .more = R"("weight_quantization": {"block": 16})"}, {},
                        "weight_quantization"));
    EXPECT_TRUE(refuses({.stage = 3}, {.optimizer = sgd}, "remove one"));
    EXPECT_TRUE(refuses({.stage = 3, .more = R"("fp8": {"enabled": true})"}, {}, "no zerod::Fp8"));
    EXPECT_TRUE(refuses({.stage = 3}, {.groups = {{{model->in->bias}}, {{model->in->bias}}}},
                        "in.bias is in parameter groups 0 and 1"));
    EXPECT_TRUE(refuses({.stage = 2 + world.rank()}, {}, "different configs"));
    const at::Tensor own = model->out->weight.data();
    model->out->weight.set_data(model->in->weight);
    EXPECT_TRUE(refuses({.stage = 3}, {}, "in.weight and out.weight are two tensors"));
    model->out->weight.set_data(own);

    const Engine engine(model, world, Settings{.stage = 1}.Json());
    EXPECT_TRUE(refuses({}, {}, "another engine"));
  });
}

TEST(EngineMisuse, AnOptimizerOverTheModulesOwnParametersIsRefused) {
  RunOnRanks(1, [](const World& world) {
    const auto model = std::make_shared<Stack>();
    const EngineOptions options{.optimizer = [&](const auto&) {
      return std::make_unique<torch::optim::SGD>(model->parameters(), 0.1);
    }};
    EXPECT_TRUE(Throws([&] { Engine(model, world, "{}", options); }, {"tensors that it is given"}));
  });
}

TEST(Engine, GivesInputGradientsOutsideItsOwnBackward) {
  RunOnRanks(2, [](const World& world) {
    const at::Tensor x = Input().requires_grad_();
    const at::Tensor expected =
        torch::autograd::grad({Maker<Stack>()()->forward(x, 0).sum()}, {x})[0];
    Engine engine(Maker<Stack>()(), world, Settings{.stage = 3}.Json());
    EXPECT_TRUE(Near(torch::autograd::grad({engine.Forward(x, 0).sum()}, {x})[0], expected, 1e-6));
    for (const at::Tensor& parameter : engine.module().parameters()) {
      EXPECT_EQ(parameter.storage().nbytes(), 0);
    }
  });
}

}  // namespace
}  // namespace zerod
