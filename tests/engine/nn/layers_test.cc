// Linear and TiledLinear.

#include <ATen/autocast_mode.h>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/engine/support/transforms.h"

namespace zerod {
namespace {

namespace nn = torch::nn;

std::string Stage3() { return Settings{.stage = 3, .micro_batches = 2}.Json(); }

// A plain layer, and the ZeRO-3 linear with its values in a stage-3 engine.
struct LayerPair {
  LayerPair(const World& world, bool bias)
      : plain([&] {
          at::manual_seed(3);
          return nn::Linear(nn::LinearOptions(6, 5).bias(bias));
        }()),
        layer(plain->options),
        engine(layer, world, Stage3()) {
    engine.SetParameter(layer->weight, plain->weight);
    if (bias) engine.SetParameter(layer->bias, plain->bias);
  }

  void ExpectSameGradients(double tolerance) {
    EXPECT_TRUE(Near(engine.GetGradient(layer->weight), plain->weight.grad(), tolerance));
    if (!layer->bias.defined()) return;
    EXPECT_TRUE(Near(engine.GetGradient(layer->bias), plain->bias.grad(), tolerance));
  }

  nn::Linear plain;
  Linear layer;
  Engine<LinearImpl> engine;
};

TEST(Linear, MatchesThePlainLayerForAnyNumberOfDimensions) {
  RunOnRanks(2, [](const World& world) {
    for (const bool bias : {false, true}) {
      for (const std::vector<int64_t>& shape :
           {std::vector<int64_t>{6}, {0, 6}, {4, 6}, {2, 3, 6}}) {
        LayerPair pair(world, bias);
        const at::Tensor x = at::randn(shape).requires_grad_();
        const at::Tensor plain_x = x.detach().requires_grad_();
        const at::Tensor output = pair.engine.Forward(x);
        const at::Tensor expected = pair.plain(plain_x);
        EXPECT_TRUE(Near(output, expected, 1e-6));
        EXPECT_EQ(pair.layer->weight.storage().nbytes(), 0);
        pair.engine.Backward(output.sin().sum());
        expected.sin().sum().backward();
        EXPECT_TRUE(Near(x.grad() * 2, plain_x.grad(), 1e-6));
        pair.ExpectSameGradients(1e-6);
      }
    }
  });
}

TEST(Linear, WorksShardedUnderGradAndVmap) {
  RunOnRanks(2, [](const World& world) {
    for (const bool bias : {false, true}) {
      LayerPair pair(world, bias);
      const UnaryFunction sharded = [&](const at::Tensor& x) {
        return pair.engine.Forward(x).sin().sum();
      };
      const UnaryFunction plain = [&](const at::Tensor& x) { return pair.plain(x).sin().sum(); };
      const at::Tensor x = at::randn({4, 6});
      const at::Tensor by_hand = pair.plain(x).cos().matmul(pair.plain->weight);

      const auto [gradient, value] = GradAndValue(sharded, x);
      EXPECT_TRUE(Near(gradient, by_hand, 1e-6));
      EXPECT_TRUE(Near(value, plain(x), 1e-6));
      EXPECT_TRUE(Near(Grad(sharded)(x[0]), by_hand[0], 1e-6));
      EXPECT_TRUE(Near(Vmap(sharded)(x), pair.plain(x).sin().sum(1), 1e-6));
      EXPECT_TRUE(Near(Vmap(Grad(sharded))(x), by_hand, 1e-6));
      EXPECT_EQ(pair.layer->weight.storage().nbytes(), 0);

      // A transform's result can be trained on.
      pair.engine.Backward(Grad(sharded)(x).square().sum() + Vmap(sharded)(x).sum());
      (by_hand.square().sum() + plain(x)).backward();
      pair.ExpectSameGradients(1e-5);
    }
  });
}

class Autocast {
 public:
  explicit Autocast(std::optional<at::ScalarType> type) {
    at::autocast::set_autocast_enabled(at::kCPU, type.has_value());
    if (type) at::autocast::set_autocast_dtype(at::kCPU, *type);
  }
  ~Autocast() {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
  }
};

TEST(Linear, BackwardUsesTheAutocastOfItsForward) {
  using Type = std::optional<at::ScalarType>;
  RunOnRanks(2, [](const World& world) {
    for (const Type forward : {Type(), Type(at::kBFloat16), Type(at::kHalf)}) {
      for (const Type backward : {Type(), Type(at::kBFloat16), Type(at::kHalf)}) {
        LayerPair pair(world, true);
        const at::Tensor x = at::randn({4, 6}).requires_grad_();
        const at::Tensor plain_x = x.detach().requires_grad_();
        const auto [output, expected] = [&] {
          const Autocast autocast(forward);
          return std::pair(pair.engine.Forward(x), pair.plain(plain_x));
        }();
        EXPECT_EQ(output.scalar_type(), forward.value_or(at::kFloat));
        expected.to(at::kFloat).square().sum().backward();

        const at::Tensor loss = output.to(at::kFloat).square().sum();
        const Autocast autocast(backward);
        const at::Tensor gradient = torch::autograd::grad({loss}, {x}, {}, true)[0];
        EXPECT_EQ(gradient.scalar_type(), at::kFloat);
        EXPECT_TRUE(Near(gradient, plain_x.grad(), 1e-6));
        pair.engine.Backward(loss);
        pair.ExpectSameGradients(1e-6);
      }
    }
  });
}

TEST(Linear, KeepsNoCastCopyOfItsWeightUnderAutocast) {
  RunOnRanks(2, [](const World& world) {
    LayerPair pair(world, false);
    const at::Tensor x = at::ones({1, 6}).requires_grad_();
    const Autocast autocast(at::kBFloat16);
    const at::Tensor output = pair.engine.Forward(x);
    // With a copy, backward would not see this change, which autograd is not told of.
    const GatherScope gathered(pair.engine, {pair.layer->weight});
    pair.layer->weight.data().fill_(1);
    EXPECT_TRUE(Near(torch::autograd::grad({output.sum()}, {x})[0], at::full({1, 6}, 5), 0));
  });
}

TEST(Linear, RunsAHookOnItsWeight) {
  RunOnRanks(2, [](const World& world) {
    LayerPair pair(world, false);
    pair.layer->weight.register_hook([](const at::Tensor& gradient) { return gradient * 3; });
    const at::Tensor x = at::randn({4, 6});
    pair.engine.Backward(pair.engine.Forward(x).sum());
    (3 * pair.plain(x).sum()).backward();
    pair.ExpectSameGradients(1e-6);
  });
}

struct BiasReturning : nn::LinearImpl {
  using LinearImpl::LinearImpl;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): as modules do in LibTorch.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& x) {
    return {at::linear(x, weight), bias};
  }
};

at::Tensor Sum(const at::Tensor& output) { return output; }
at::Tensor Sum(const std::tuple<at::Tensor, at::Tensor>& parts) {
  return std::get<1>(parts).defined() ? std::get<0>(parts) + std::get<1>(parts)
                                      : std::get<0>(parts);
}

template <typename Tiled>
void ExpectPlainLayer(const World& world, int64_t in, int64_t out, bool bias, TileSplits splits,
                      double tolerance) {
  SCOPED_TRACE(testing::Message() << in << " to " << out << " in " << splits.in << "x"
                                  << splits.out);
  at::manual_seed(5);
  nn::Linear plain(nn::LinearOptions(in, out).bias(bias));
  const auto tiled = [&] {
    const ShardedScope sharded(world);
    return std::make_shared<Tiled>(*plain, splits);
  }();
  Engine engine(tiled, world, Stage3());
  const at::Tensor x = at::randn({2, 3, in}).requires_grad_();
  const at::Tensor plain_x = x.detach().requires_grad_();
  const at::Tensor output = Sum(engine.Forward(x));
  EXPECT_TRUE(Near(output, plain(plain_x), tolerance));
  engine.Backward(output.sin().sum());
  plain(plain_x).sin().sum().backward();
  EXPECT_TRUE(Near(x.grad() * 2, plain_x.grad(), tolerance));

  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> biases;
  for (int64_t row = 0; row < splits.out; ++row) {
    std::vector<at::Tensor> tiles;
    for (int64_t column = 0; column < splits.in; ++column) {
      const auto& tile = tiled->tile(row, column);
      tiles.push_back(engine.GetGradient(tile.weight));
      EXPECT_EQ(tile.bias.defined(), bias && column == splits.in - 1);
      if (tile.bias.defined()) biases.push_back(engine.GetGradient(tile.bias));
    }
    rows.push_back(at::cat(tiles, 1));
  }
  EXPECT_TRUE(Near(at::cat(rows), plain->weight.grad(), tolerance));
  EXPECT_TRUE(!bias || Near(at::cat(biases), plain->bias.grad(), tolerance));
}

TEST(TiledLinear, MatchesThePlainLayer) {
  RunOnRanks(2, [](const World& world) {
    ExpectPlainLayer<TiledLinearImpl<>>(world, 10, 7, true, {3, 2}, 1e-6);
    for (const bool bias : {false, true}) {
      for (const auto& [in, out] : {std::pair(32, 32), {23, 29}, {29, 23}}) {
        for (const TileSplits splits : {TileSplits{1, 1}, {2, 2}, {3, 4}}) {
          ExpectPlainLayer<TiledLinearImpl<>>(world, in, out, bias, splits, 1e-4);
          ExpectPlainLayer<TiledLinearImpl<nn::LinearImpl>>(world, in, out, bias, splits, 1e-4);
          ExpectPlainLayer<TiledLinearReturnBiasImpl<BiasReturning>>(world, in, out, bias, splits,
                                                                     1e-4);
        }
      }
    }
    for (const int64_t splits : {1, 2, 5, 32}) {
      ExpectPlainLayer<TiledLinearImpl<>>(world, 32, 40, true, {splits, splits}, 1e-4);
    }
  });
}

TEST(TiledLinear, RefusesImpossibleSplitsAndAnInputOfTheWrongWidth) {
  RunOnRanks(2, [](const World& world) {
    for (const TileSplits splits : {TileSplits{0, 1}, {1, 0}, {33, 1}, {1, 33}}) {
      EXPECT_TRUE(
          Throws([&] { TiledLinearImpl<>(nn::LinearOptions(32, 32), splits); }, {"from 1 to 32"}));
    }
    Engine engine(std::make_shared<TiledLinearImpl<>>(nn::LinearOptions(10, 7), TileSplits{3, 2}),
                  world, Stage3());
    EXPECT_TRUE(Throws([&] { engine.Forward(at::ones({2, 11})); }, {"10 inputs", "[2, 11]"}));
    EXPECT_EQ(engine.Forward(at::ones({2, 10})).size(1), 7);
  });
}

TEST(TiledLinear, GathersOnlyATileAndItsPrefetch) {
  RunOnRanks(2, [](const World& world) {
    constexpr int64_t kSide = 64;
    constexpr int64_t kTileBytes = kSide * kSide * 4;
    const auto tiled = std::make_shared<TiledLinearImpl<>>(
        nn::LinearOptions(3 * kSide, 2 * kSide).bias(false), TileSplits{3, 2});
    EXPECT_LE(tiled->tile(0, 0).weight.abs().max().item<double>(), 1 / std::sqrt(3 * kSide));
    Engine engine(tiled, world, Stage3());
    const int64_t at_rest = engine.memory().device_bytes;
    const at::Tensor output = engine.Forward(at::ones({2, 3 * kSide}).requires_grad_());
    EXPECT_EQ(engine.memory().device_bytes - at_rest, 2 * kTileBytes);
    // Backward adds one tile's gradient as it is made, and one's as it is sent and received.
    engine.Backward(output.sum());
    EXPECT_LE(engine.memory().device_bytes - at_rest, 4 * kTileBytes + kTileBytes / 2);
  });
}

}  // namespace
}  // namespace zerod
