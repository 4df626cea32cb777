// Frozen linear layers in NF4. tests/python/test_qlora.py compares the numbers with bitsandbytes'.

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

std::shared_ptr<Model> WithFrozenMatrices() {
  std::shared_ptr<Model> model = Maker<Stack>()();
  for (const auto& item : model->named_parameters()) {
    if (item.key().ends_with("up.weight") || item.key() == "in.weight")
      item.value().requires_grad_(false);
  }
  return model;
}

TEST(Quantize, TrainsAsAPlainLoopDoesOnTheRoundedWeights) {
  RunOnRanks(2, [](const World& world) {
    const Settings settings{.stage = 3, .quantize = true};
    Engine engine(WithFrozenMatrices(), world, settings.Json());
    std::shared_ptr<Model> plain = WithFrozenMatrices();
    for (const auto& [name, rounded] : Weights(engine)) {
      const at::Tensor weight = plain->named_parameters()[name];
      EXPECT_EQ(rounded.equal(weight), weight.requires_grad()) << name;
      // Half the widest gap between two levels.
      EXPECT_TRUE(Near(rounded, weight, 0.152 * weight.abs().max().item<double>())) << name;
      weight.detach().copy_(rounded);
    }
    ExpectSame(Train(engine, 3), TrainPlainly([&] { return plain; }, settings, 3), 1e-5);
  });
}

TEST(Quantize, HasTheSameBitsInEveryLayoutAndAfterASave) {
  const Settings base{
      .precision = kBf16, .persistence_threshold = 500, .reproducible = true, .quantize = true};
  const TempDir dir;
  RunOnRanks(4, [&](const World& world) {
    Engine whole(WithFrozenMatrices(), World::FromEnvironment(), base.Json());
    const History start = Train(whole, 1);
    const History expected = Train(whole, 1);
    std::vector<Settings> layouts = EveryLayout(base);
    for (const int stage : {2, 3}) {
      Settings& hybrid = layouts.emplace_back(base);
      hybrid.stage = stage;
      hybrid.shard_size = 2;
    }
    for (const Settings& settings : layouts) {
      SCOPED_TRACE(settings);
      Engine first(WithFrozenMatrices(), world, settings.Json());
      ExpectSame(Train(first, 1), start, 0);
      first.SaveCheckpoint(dir.path());
      Engine second(WithFrozenMatrices(), world, settings.Json(),
                    {.initializer = [](auto&, auto, auto& out) { out.fill_(1); }});
      second.LoadCheckpoint(dir.path());
      ExpectSame(Train(second, 1), expected, 0);
    }
  });
}

TEST(Quantize, HoldsFourAndAHalfBitsAndNeedsSomethingFrozen) {
  RunOnGloo(2, [](const World& world) {
    for (const int stage : {2, 3}) {
      const Settings settings{.stage = stage, .optimizer = "", .quantize = true};
      const Engine frozen(Linear(torch::nn::LinearOptions(256, 256).bias(false)), world,
                          settings.Json());
      EXPECT_EQ(frozen.memory().device_bytes, 256 * 256 * 4.5 / 8 / (stage == 3 ? 2 : 1));
    }
    EXPECT_TRUE(Throws([&] { Engine(Maker<Stack>()(), world, Settings{.quantize = true}.Json()); },
                       {"no frozen linear layer"}));
  });
}

}  // namespace
}  // namespace zerod
