#include <ATen/CPUGeneratorImpl.h>

#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

struct Format {
  double largest;
  int mantissa_bits;
  int least_exponent;
};
constexpr Format kE4M3{448, 3, -6};
constexpr Format kE5M2{57344, 2, -14};

// From the formats' definitions, with none of LibTorch's FP8 types.
at::Tensor Round(const at::Tensor& tensor, Format format, const at::Tensor& maximum) {
  const at::Tensor scale = format.largest / maximum;
  const at::Tensor scaled =
      (tensor.detach() * scale).to(at::kDouble).clamp(-format.largest, format.largest);
  const at::Tensor spacing =
      at::exp2(scaled.abs().log2().floor().clamp_min(format.least_exponent) - format.mantissa_bits);
  return (scaled / spacing).round() * spacing / scale;
}

at::Tensor Max(const at::Tensor& tensor) { return tensor.detach().abs().max(); }

TEST(Fp8Linear, RoundsToRealFp8WithTheScalesOfItsHistory) {
  RunOnRanks(1, [](const World&) {
    for (const bool use_latest : {false, true}) {
      for (const WeightLayout layout : {WeightLayout::kOutIn, WeightLayout::kInOut}) {
        at::manual_seed(1);
        Fp8Linear layer(torch::nn::LinearOptions(24, 16), Fp8Options{2, use_latest}, layout);
        const auto out_in = [&](const at::Tensor& t) {
          return layout == WeightLayout::kOutIn ? t : t.t();
        };
        std::vector<at::Tensor> past;
        for (const double size : {8.0, 1.0, 0.25, 3.0, 1.0}) {
          const at::Tensor x = (at::randn({5, 24}) * size).requires_grad_();
          const at::Tensor gradient = at::randn({5, 16}) / size;
          const at::Tensor own = at::stack({Max(x), Max(layer->weight), Max(gradient)});
          at::Tensor maxima = past.empty() ? own : past.back();
          if (!use_latest && past.size() > 1) maxima = at::maximum(maxima, past[past.size() - 2]);
          const at::Tensor x8 = Round(x, kE4M3, maxima[0]);
          const at::Tensor weight8 = Round(out_in(layer->weight), kE4M3, maxima[1]);
          const at::Tensor gradient8 = Round(gradient, kE5M2, maxima[2]);

          layer->zero_grad();
          const at::Tensor output = layer(x);
          output.backward(gradient);
          EXPECT_TRUE(Near(output, x8.mm(weight8.t()) + layer->bias, 1e-5));
          EXPECT_TRUE(Near(x.grad(), gradient8.mm(weight8), 1e-5));
          EXPECT_TRUE(Near(out_in(layer->weight.grad()), gradient8.t().mm(x8), 1e-5));
          EXPECT_TRUE(Near(layer->bias.grad(), gradient.sum(0), 1e-6));
          layer->EndStep(layer->TakeMaxima(), 1);
          past.push_back(own);
        }
      }
    }
    EXPECT_EQ(Fp8Linear(2, 2)->named_buffers()["amax_history"].size(0), 16);
    EXPECT_FALSE(Fp8IsNative(at::kCPU));
  });
}

TEST(Fp8Linear, AnOverflowSkipsTheStepAndStaysOutOfTheHistory) {
  RunOnRanks(2, [](const World& world) {
    const Fp8Linear layer(8, 8);
    const Settings settings{
        .stage = 3,
        .precision = R"("fp16": {"enabled": true, "initial_scale_power": 4, "hysteresis": 1})",
        .micro_batches = 2};
    Engine engine(layer, world, settings.Json());
    const auto step = [&](double factor) {
      const at::Tensor output = engine.Forward(at::full({2, 8}, 1.0 + world.rank()));
      engine.Backward(output.to(at::kFloat).sum() * (world.rank() == 1 ? factor : 1));
      return engine.Step().value();
    };
    EXPECT_FALSE(step(3).skipped);
    EXPECT_EQ(layer->amax_history.scalar_type(), at::kFloat);
    EXPECT_EQ(layer->amax_history[0][0].item<float>(), 2);
    EXPECT_EQ(layer->amax_history[0][2].item<float>(), 3 * 16 / 2);

    // The gradient's history follows the loss scale down.
    const at::Tensor expected = layer->amax_history * at::tensor({1.0f, 1.0f, 0.5f});
    EXPECT_TRUE(step(1e6).skipped);
    EXPECT_TRUE(Near(layer->amax_history, expected, 0));
  });
}

// One 768x768 layer, with Adam at 1e-5, for 128 batches of 16.
void ExpectStagesToAgree(const std::string& precision) {
  RunOnLateTransport(2, [&](const World& world) {
    for (const bool reproducible : {false, true}) {
      std::vector<double> losses;
      for (const int stage : {0, 1, 2, 3}) {
        at::manual_seed(1);
        const Settings settings{.stage = stage,
                                .precision = precision,
                                .micro_batches = 2,
                                .reproducible = reproducible,
                                .clipping = 1,
                                .optimizer = R"({"type": "Adam", "params": {"lr": 1e-5}})"};
        Engine engine(Fp8Linear(768, 768), world, settings.Json());
        const at::Tensor x = at::randn({8, 768}, at::detail::createCPUGenerator(world.rank()));
        std::vector<double> run;
        for (int batch = 0; batch < 128; ++batch) {
          const at::Tensor output = engine.Forward(x + 0.1 * at::randn({8, 768}));
          engine.Backward(at::cross_entropy_loss(output.to(at::kFloat), x.argmax(1)));
          run.push_back(engine.Step().value().loss);
        }
        EXPECT_EQ(engine.skipped_steps(), 0);
        EXPECT_LT(run.back(), run.front() - 0.1);
        losses.push_back(run.back());
      }
      for (const double loss : losses) EXPECT_NEAR(loss, losses[0], reproducible ? 0 : 1e-5);
    }
  });
}

TEST(Fp8Linear, StagesAgreeOverFp32) { ExpectStagesToAgree(Settings().precision); }
TEST(Fp8Linear, StagesAgreeOverBf16) { ExpectStagesToAgree(kBf16); }
TEST(Fp8Linear, StagesAgreeOverFp16WithAStaticScale) {
  ExpectStagesToAgree(R"("fp16": {"enabled": true, "loss_scale": 0.1})");
}

}  // namespace
}  // namespace zerod
