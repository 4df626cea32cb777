#include "worker/kernels/kernels.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <hwy/targets.h>

#include <cmath>

#include "tests/worker/ranks.h"

namespace zerod::kernels {
namespace {

constexpr int64_t kLength = 1001 * kBlock;
constexpr std::array kTypes = {at::kFloat, at::kBFloat16, at::kHalf};

// Runs `test` with each instruction set that this machine has, on one thread and on three. With
// `same_bits`, it must return the same each time.
void OnEveryTarget(bool same_bits, const std::function<at::Tensor()>& test) {
  RunProcesses(1, [&](int) {
    at::Tensor first;
    for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
      for (const int threads : {1, 3}) {
        SCOPED_TRACE(testing::Message() << hwy::TargetName(targets & -targets) << " x" << threads);
        hwy::SetSupportedTargetsForTest(targets);
        at::set_num_threads(threads);
        at::manual_seed(1);
        const at::Tensor result = test();
        if (!first.defined()) first = result;
        EXPECT_TRUE(!same_bits || first.equal(result));
      }
    }
  });
}

TEST(Kernels, AddInOrderRoundsAsOneAdditionAfterAnother) {
  OnEveryTarget(true, [] {
    const at::Tensor sum = at::full(kLength, NAN, at::kFloat);
    at::Tensor expected;
    for (const at::ScalarType type : kTypes) {
      const std::vector<at::Tensor> sources = (at::randn({3, kLength}) * 100).to(type).unbind();
      EXPECT_FALSE(AddInOrder(sum, sources, /*overwrite=*/!expected.defined()));
      for (const at::Tensor& source : sources) {
        expected = expected.defined() ? expected + source.to(at::kFloat) : source.to(at::kFloat);
      }
      EXPECT_TRUE(Near(sum, expected, 0));
    }
    return sum;
  });
}

TEST(Kernels, AddInOrderFindsTheFirstValueThatIsNotFiniteEvenInPlace) {
  OnEveryTarget(false, [] {
    for (const float bad : {INFINITY, -INFINITY, NAN}) {
      const std::vector<at::Tensor> sources = at::randn({3, kLength}).unbind();
      sources[2][70001] = bad;
      sources[0][70002] = bad;
      sources[1][kLength - 1] = bad;
      const NonFinite found = AddInOrder(sources[0], sources, true).value();
      EXPECT_EQ(found.source, 2);
      EXPECT_EQ(found.index, 70001);
    }
    return at::Tensor();
  });
}

TEST(Kernels, SquaresDoNotDependOnHowBlocksAreGrouped) {
  OnEveryTarget(true, [] {
    // Squares of these would overflow and underflow in fp32.
    const at::Tensor values =
        at::randn(kLength) * at::pow(10, at::randint(-30, 30, {kLength}, at::kFloat));
    ExactSum whole;
    AddSquares(values, whole);
    EXPECT_NEAR(whole.Value() / values.to(at::kDouble).square().sum().item<double>(), 1, 1e-13);
    ExactSum parts;
    for (const at::Tensor& part : values.split(77 * kBlock)) AddSquares(part, parts);
    EXPECT_EQ(parts, whole);

    for (const float bad : {INFINITY, -INFINITY, NAN}) {
      values[kLength - 1] = bad;
      ExactSum sum;
      AddSquares(values, sum);
      EXPECT_FALSE(sum.finite());
    }
    return at::scalar_tensor(whole.Value(), at::kDouble);
  });
}

TEST(Kernels, AdamFollowsItsFormulaWithTheSameBitsEverywhere) {
  OnEveryTarget(true, [] {
    const at::Tensor state = at::randn({4, kLength});
    state[3].abs_();
    const at::Tensor old = state.to(at::kDouble);
    Update({.gradient_factor = 0.25f,
            .coupled_decay = 0.125f,
            .weight_keep = 0.75f,
            .step_size = 0.5f,
            .first_keep = 0.875f,
            .first_take = 0.125f,
            .second_keep = 0.75f,
            .second_take = 0.25f,
            .inverse_root_correction = 2,
            .eps = 0.5f},
           {state[0], state[1], state[2], state[3], {}});
    const at::Tensor gradient = old[0] / 4 + old[1] / 8;
    const at::Tensor first = 0.875 * old[2] + gradient / 8;
    const at::Tensor second = 0.75 * old[3] + gradient.square() / 4;
    const at::Tensor weight = 0.75 * old[1] - 0.5 * first / (2 * second.sqrt() + 0.5);
    EXPECT_TRUE(Near(state, at::stack({old[0], weight, first, second}), 5e-7));
    return state;
  });
}

TEST(Kernels, UpdateRoundsWeightsAsLibTorchDoes) {
  OnEveryTarget(false, [] {
    // Any bits: subnormals and values that overflow. And ties, for each type.
    at::Tensor bits = at::randint(INT32_MIN, INT32_MAX, {kLength}, at::kInt);
    bits.narrow(0, 0, 20000).bitwise_and_(~0x7fff);
    bits.narrow(0, 20000, 20000).bitwise_and_(~0xfff);
    const at::Tensor master = bits.view(at::kFloat).nan_to_num();
    for (const at::ScalarType type : kTypes) {
      const at::Tensor weights = at::empty(kLength, type);
      Update({.kind = UpdateRule::Kind::kPlainSgd}, {at::zeros(kLength), master, {}, {}, weights});
      EXPECT_TRUE(weights.equal(master.to(type))) << type;
    }
    return at::Tensor();
  });
}

TEST(Kernels, CrossEntropyMatchesAutogradForAnyLengthOfRow) {
  OnEveryTarget(false, [] {
    for (const auto& [type, tolerance] :
         {std::pair(at::kFloat, 2e-6), {at::kBFloat16, 0x1p-8}, {at::kHalf, 0x1p-11}}) {
      for (const int64_t classes : {1, 15, 16, 17, 257, 50257}) {
        const at::Tensor logits = (at::randn({5, classes}) * 30).to(type);
        const at::Tensor targets = at::randint(classes, {5}, at::kLong);
        targets[0] = classes - 1;
        const at::Tensor exact = logits.to(at::kDouble).requires_grad_();
        const at::Tensor losses = at::cross_entropy_loss(exact, targets, {}, at::Reduction::None);
        (3 * losses.sum()).backward();
        EXPECT_TRUE(Near(CrossEntropy(logits, targets, std::nullopt), losses, 2e-6));
        EXPECT_TRUE(Near(CrossEntropy(logits, targets, 3), losses, 2e-6));
        EXPECT_TRUE(Near(logits, exact.grad(), tolerance));
      }
    }
    return at::Tensor();
  });
}

TEST(Kernels, CrossEntropyDoesNotHideAnOverflow) {
  OnEveryTarget(false, [] {
    for (const float bad : {INFINITY, NAN}) {
      for (const int64_t place : {3, 99}) {
        const at::Tensor logits = at::randn({1, 100});
        logits[0][place] = bad;
        EXPECT_FALSE(std::isfinite(CrossEntropy(logits, at::zeros(1, at::kLong), 1).item<float>()));
        EXPECT_FALSE(logits.isfinite().all().item<bool>());
      }
    }
    EXPECT_TRUE(Throws([] { CrossEntropy(at::ones({1, 4}), at::full(1, 4, at::kLong), 1); },
                       {"target 4 is not one of the 4 classes"}));
    return at::Tensor();
  });
}

TEST(Kernels, RoundToFp8AgreesWithLibTorchOnEveryHalfPrecisionNumber) {
  OnEveryTarget(false, [] {
    const at::Tensor all = at::arange(-32768, 32768, at::kInt).to(at::kShort).view(at::kHalf);
    const at::Tensor finite = all.masked_select(all.isfinite()).slice(0, 5);  // With a tail.
    for (const at::ScalarType type : {at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
      for (const float scale : {1.0f, 0.3f}) {
        const float largest = LargestFp8(type);
        const RoundedToFp8 rounded = RoundToFp8(finite, scale, type);
        const at::Tensor scaled = (finite.to(at::kFloat) * scale).clamp(-largest, largest);
        EXPECT_TRUE(rounded.values.equal(scaled.to(type).to(at::kFloat)));
        EXPECT_EQ(rounded.maximum, 65504);
      }
      for (const float bad : {INFINITY, NAN}) {
        EXPECT_TRUE(std::isnan(RoundToFp8(at::tensor({1.0f, bad, 2.0f}), 1, type).maximum));
      }
    }
    return at::Tensor();
  });
}

}  // namespace
}  // namespace zerod::kernels
