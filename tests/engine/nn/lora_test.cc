#include "zerod/lora.h"

#include <ATen/ATen.h>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

constexpr int64_t kWide = 256;

struct Layers : Model {
  explicit Layers(int count = 1) {
    in = register_module("in", Linear(kWidth, kWide));
    for (int i = 0; i < count; ++i) {
      wide.push_back(
          register_module("wide" + std::to_string(i), MakeUnit<LinearImpl>(kWide, kWide)));
    }
    out = register_module("out", torch::nn::Linear(kWide, kWidth));
  }
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    at::Tensor y = in(x);
    for (const auto& layer : wide) y = layer->forward(y.tanh());
    return out(y);
  }

  Linear in = nullptr;
  std::vector<std::shared_ptr<Unit<LinearImpl>>> wide;
  torch::nn::Linear out = nullptr;
};

std::shared_ptr<Layers> Adapted(int count = 1) {
  at::manual_seed(7);
  auto model = std::make_shared<Layers>(count);
  AddLora(*model, {.rank = 2, .alpha = 3, .target_modules = {"in", "wide.*"}});
  return model;
}

TEST(AddLora, TrainsOnlyTheAdaptersAndAsAPlainLoopDoes) {
  RunOnRanks(2, [](const World& world) {
    const ModelMaker make = [] { return Adapted(); };
    const History expected = TrainPlainly(make, {}, 3);
    const auto initial = Adapted()->named_parameters();
    for (const auto& [name, weight] : expected.weights) {
      EXPECT_EQ(weight.equal(initial[name]), name.find("lora_") == std::string::npos) << name;
    }
    for (const Settings& settings : EveryLayout()) {
      SCOPED_TRACE(settings);
      ExpectSame(Train(world, make, settings, 3), expected, 1e-5);
    }
  });
}

TEST(AddLora, AMergedWeightGivesTheAdaptedLayersOutput) {
  RunOnGloo(2, [](const World& world) {
    const std::shared_ptr<Layers> model = Adapted();
    Engine<Model> engine(model, world, Settings{.stage = 3}.Json());
    Train(engine, 3);
    const at::NoGradGuard no_gradients;
    const at::Tensor x = at::randn({3, kWide});
    Unit<LinearImpl>& layer = *model->wide[0];
    const at::Tensor output = layer.forward(x);
    const at::Tensor bias = engine.GetParameter(layer.bias);
    EXPECT_TRUE(Near(at::linear(x, MergedWeight(engine, layer), bias), output, 1e-5));
    EXPECT_FALSE(Near(at::linear(x, engine.GetParameter(layer.weight), bias), output, 1e-3));
  });
}

TEST(AddLora, TheBaseTakesTwoBytesAParameterAndNoMore) {
  RunOnGloo(2, [](const World& world) {
    for (const int stage : {0, 1, 2, 3}) {
      const auto bytes = [&](int layers) {
        Engine<Model> engine(
            Adapted(layers), world,
            Settings{.stage = stage, .precision = kBf16, .micro_batches = 2}.Json());
        Train(engine, 1);
        return static_cast<double>(engine.memory().device_bytes);
      };
      const double each = (bytes(6) - bytes(3)) / 3 / kWide / kWide;
      const double weights = stage == 3 ? 1 : 2;
      EXPECT_GE(each, weights) << stage;
      EXPECT_LT(each, weights + 0.5) << stage;  // With the adapter's own state.
    }
  });
}

TEST(AddLora, DropsTheAdaptersInputInTrainingOnly) {
  RunOnGloo(1, [](const World&) {
    Layers model;
    const at::Tensor x = at::randn({50, kWidth});
    const at::Tensor plain = model.in(x);
    AddLora(model, {.dropout = 0.5, .target_modules = {"in"}});
    EXPECT_TRUE(model.in(x).equal(plain));
    model.in->adapter->b->weight.detach().fill_(1);
    EXPECT_FALSE(model.in(x).equal(model.in(x)));
    model.eval();
    EXPECT_TRUE(model.in(x).equal(model.in(x)));
  });
}

TEST(AddLora, NamesWhatItCannotAdaptAndThenChangesNothing) {
  RunOnGloo(1, [](const World&) {
    Layers model;
    EXPECT_TRUE(Throws([&] { AddLora(model, {}); }, {"out is a torch::nn::Linear"}));
    EXPECT_TRUE(Throws([&] { AddLora(model, {.target_modules = {"ni"}}); }, {"'ni'", "wide0"}));
    EXPECT_TRUE(Throws([&] { AddLora(model, {.rank = 0}); }, {"rank"}));
    EXPECT_TRUE(model.in->weight.requires_grad() && !model.in->adapter);
    EXPECT_TRUE(Throws([] { AddLora(*Adapted(), {}); }, {"in has an adapter already"}));
  });
}

}  // namespace
}  // namespace zerod
