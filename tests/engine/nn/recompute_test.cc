#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

TEST(Recompute, GivesTheSameBitsAndRandomNumbersAndKeepsNoActivation) {
  RunOnRanks(1, [](const World&) {
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
    int runs = 0;
    const auto function = [&](const at::Tensor& a, double rate,
                              const std::vector<at::Tensor>& more) {
      ++runs;
      const at::Tensor inner = at::dropout(a * more[0], rate, true);
      activation = inner.storage().getWeakStorageImpl();
      return std::tuple(inner.sin(), more[1] + 1, std::optional(inner.cos()), 5);
    };
    const auto run = [&](bool recompute) {
      at::manual_seed(1);
      const at::Tensor a = at::randn(100).requires_grad_();
      const std::vector<at::Tensor> more = {at::randn(100).requires_grad_(), at::arange(3)};
      const auto [first, counts, unused, five] =
          recompute ? Recompute(function, a, 0.5, more) : function(a, 0.5, more);
      EXPECT_EQ(activation->expired(), recompute);
      EXPECT_TRUE(Near(counts, at::arange(1, 4), 0));
      EXPECT_EQ(five, 5);
      const at::Tensor between = at::randn(100);
      first.sum().backward();
      return at::stack({first, a.grad(), more[0].grad(), between, at::randn(100)});
    };
    EXPECT_TRUE(Near(run(true), run(false), 0));
    EXPECT_EQ(runs, 3);
  });
}

TEST(Recompute, RunsAgainUnderTheFirstRunsAutocast) {
  RunOnRanks(1, [](const World&) {
    std::vector<at::ScalarType> types;
    const at::Tensor x = at::randn({3, 3}).requires_grad_();
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const at::Tensor y = Recompute(
        [&](const at::Tensor& a) {
          at::Tensor product = a.mm(a);
          types.push_back(product.scalar_type());
          return product;
        },
        x);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    y.sum().backward();
    EXPECT_EQ(types, std::vector(2, at::kBFloat16));
    EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
    EXPECT_EQ(x.grad().scalar_type(), at::kFloat);
  });
}

TEST(Recompute, RefusesWhatItCannotDifferentiate) {
  RunOnRanks(1, [](const World&) {
    const at::Tensor x = at::randn(3).requires_grad_();
    const at::Tensor captured = x.exp();
    EXPECT_TRUE(Throws([&] { Recompute([=](const at::Tensor& a) { return a * captured; }, x); },
                       {"ExpBackward", "not one of its arguments"}));
    EXPECT_TRUE(
        Throws([] { Recompute([](const at::Tensor& a) { return a.add_(1); }, at::ones(1)); },
               {"changed an argument in place"}));
    const auto sine = [](const at::Tensor& a) { return a.sin(); };
    EXPECT_TRUE(Throws([&] { torch::autograd::grad({Recompute(sine, x).sum()}, {x}); },
                       {"plain backward"}));
    const at::Tensor input = x * 2;
    const at::Tensor output = Recompute(sine, input);
    input.zero_();
    EXPECT_TRUE(Throws([&] { output.sum().backward(); }, {"modified by an inplace operation"}));
  });
}

// Recomputes around two units, and again inside that and inside a unit. Its input needs no
// gradient.
struct Recomputing : Stack {
  using Stack::Stack;
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    const auto inner = [this](const at::Tensor& h) { return blocks[1]->forward(h); };
    const at::Tensor hidden = Recompute(
        [this, inner](const at::Tensor& h) { return Recompute(inner, blocks[0]->forward(in(h))); },
        x);
    return out(blocks[2]->Run([&] {
      return Recompute([this](const at::Tensor& h) { return blocks[2]->Residual::forward(h); },
                       hidden);
    }));
  }
};

TEST(Recompute, ChangesNoBitAroundOrInsideUnitsInAnyLayout) {
  RunOnRanks(2, [](const World& world) {
    const History expected = Train(world, Maker<Stack>(0.3), {.reproducible = true}, 3);
    for (Settings settings : EveryLayout({.reproducible = true})) {
      if (settings.offload_optimizer) {
        settings.more = R"("activation_checkpointing": {"cpu_checkpointing": true})";
      }
      SCOPED_TRACE(settings);
      ExpectSame(Train(world, Maker<Recomputing>(0.3), settings, 3), expected, 0);
    }
  });
}

TEST(Recompute, MayWrapTheEnginesWholeForward) {
  RunOnRanks(2, [](const World& world) {
    const Settings settings{.stage = 3, .micro_batches = 2, .reproducible = true};
    Engine engine(Maker<Stack>(0.3)(), world, settings.Json());
    const Batch batch = MakeBatch(0, world.rank());
    engine.Backward(Loss(
        Recompute([&](const at::Tensor& x) { return engine.Forward(x, 0); }, batch.x), batch.y));
    const StepResult result = engine.Step().value();
    ExpectSame({{result.loss}, {result.grad_norm}, Weights(engine)},
               Train(world, Maker<Stack>(0.3), settings, 1), 0);
  });
}

TEST(Recompute, CpuCheckpointingKeepsACopyInPlaceOfTheInput) {
  RunOnRanks(1, [](const World& world) {
    for (const bool on_host : {false, true}) {
      const Settings settings{.more =
                                  c10::str(R"("activation_checkpointing": {"cpu_checkpointing": )",
                                           on_host ? "true}" : "false}")};
      Engine engine(Maker<Stack>()(), world, settings.Json());
      at::Tensor input = at::randn(3).requires_grad_() * 2;
      const auto memory = input.storage().getWeakStorageImpl();
      const at::Tensor output =
          engine.Run([&] { return Recompute([](const at::Tensor& a) { return a.sin(); }, input); });
      input.reset();
      EXPECT_EQ(memory.expired(), on_host);
    }
  });
}

}  // namespace
}  // namespace zerod
