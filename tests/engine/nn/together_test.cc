// Several linear layers in one product, against the same layers one at a time.

#include <ATen/ATen.h>

#include "engine/nn/linear_function.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

constexpr int64_t kHidden = 32;

struct Fan : Model {
  Fan(bool together, bool adapted, double dropout = 0) : together(together) {
    // The second weight is small enough to stay unsharded by itself.
    for (const int64_t out : {12, 4, 4}) {
      const std::string name = c10::str("side", sides.size());
      sides.push_back(register_module(name, Linear(kHidden, out)).get());
    }
    if (!adapted) return;
    AddLora(*this,
            {.rank = 2, .alpha = 3, .dropout = dropout, .target_modules = {"in", "side[02]"}});
    const at::NoGradGuard no_grad;
    for (const at::Tensor& parameter : parameters()) parameter.copy_(parameter.to(at::kBFloat16));
  }
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    const at::Tensor hidden = in(x).tanh();
    if (together) return ApplyTogether(sides, hidden);
    return at::cat(
        {sides[0]->forward(hidden), sides[1]->forward(hidden), sides[2]->forward(hidden)}, 1);
  }

  bool together;
  Linear in = register_module("in", Linear(kWidth, kHidden));
  std::vector<LinearImpl*> sides;
};

TEST(Together, TrainsAsTheLayersApartDoWithTheSameBitsWhereverTheWeightsLie) {
  RunOnRanks(2, [](const World& world) {
    for (const auto& [adapted, dropout] : {std::pair(false, 0.0), {true, 0.0}, {true, 0.3}}) {
      const ModelMaker make = Maker<Fan>(true, adapted, dropout);
      const Settings base{.stage = 2, .reproducible = true};
      const History expected = Train(world, make, base, 3);
      ExpectSame(expected, Train(world, Maker<Fan>(false, adapted, dropout), base, 3), 1e-5);
      for (const int64_t threshold : {0, 200}) {
        const Settings settings{
            .stage = 3, .persistence_threshold = threshold, .reproducible = true};
        ExpectSame(Train(world, make, settings, 3), expected, 0);
      }
    }
  });
}

TEST(Together, NeighbouringWeightsAreNotCopied) {
  RunOnRanks(1, [](const World& world) {
    const auto model = std::make_shared<Fan>(true, false);
    const Engine<Model> engine(model, world, Settings().Json());
    const at::NoGradGuard no_grad;
    const std::vector weights = {model->sides[0]->weight, model->sides[1]->weight};
    EXPECT_TRUE(Stacked(weights).equal(at::cat(weights)));
    EXPECT_EQ(Stacked(weights).data_ptr(), weights[0].data_ptr());
  });
}

TEST(FrozenMatrixType, HoldsTheBaseIn16BitsAndLosesNothing) {
  RunOnRanks(2, [](const World& world) {
    const History expected = TrainPlainly(Maker<Fan>(false, true), {}, 3);
    for (const Settings& settings : EveryLayout()) {
      SCOPED_TRACE(settings);
      const auto model = std::dynamic_pointer_cast<Fan>(Maker<Fan>(true, true)());
      Engine<Model> engine(model, world, settings.Json(), {.frozen_matrix_type = at::kBFloat16});
      EXPECT_EQ(model->in->weight.scalar_type(), at::kBFloat16);
      EXPECT_EQ(model->in->bias.scalar_type(), at::kFloat);
      ExpectSame(Train(engine, 3), expected, 1e-5);
    }
    EXPECT_TRUE(Throws(
        [&] {
          const Engine engine(Maker<Fan>(true, true)(), world, Settings{.precision = kFp16}.Json(),
                              {.frozen_matrix_type = at::kBFloat16});
        },
        {"is for an engine in fp32"}));
  });
}

}  // namespace
}  // namespace zerod
