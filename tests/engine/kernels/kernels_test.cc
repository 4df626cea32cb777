#include "engine/kernels/kernels.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <hwy/targets.h>

#include <cmath>

#include "engine/kernels/products.h"
#include "tests/engine/support/ranks.h"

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

std::optional<NonFinite> AddAndFind(const at::Tensor& sum, std::span<const at::Tensor> sources,
                                    bool overwrite) {
  const at::Tensor fault = at::zeros(1, at::kLong);
  AddInOrder(sum, sources, overwrite, fault);
  return ReadFault(fault.item<int64_t>());
}

ExactSum SumOfSquares(const std::vector<at::Tensor>& parts) {
  const at::Tensor squares = at::zeros(kSquareWords, at::kLong);
  for (const at::Tensor& part : parts) AddSquares(part, squares);
  return ReadSquares(squares);
}

at::Tensor Fp32(double value) { return at::scalar_tensor(value, at::kFloat); }

TEST(Kernels, AddInOrderRoundsAsOneAdditionAfterAnother) {
  OnEveryTarget(true, [] {
    const at::Tensor sum = at::full(kLength, NAN, at::kFloat);
    at::Tensor expected;
    for (const at::ScalarType type : kTypes) {
      const std::vector<at::Tensor> sources = (at::randn({3, kLength}) * 100).to(type).unbind();
      EXPECT_FALSE(AddAndFind(sum, sources, /*overwrite=*/!expected.defined()));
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
      const NonFinite found = AddAndFind(sources[0], sources, true).value();
      EXPECT_EQ(found.source, 2);
      EXPECT_EQ(found.index, 70001);
    }
    return at::Tensor();
  });
}

TEST(Kernels, AddInOrderTakesAnyNumberOfSourcesAndTheSumMayBeALateOne) {
  const std::vector<at::Tensor> sources = at::randn({150, kBlock}).unbind();
  at::Tensor expected = at::zeros(kBlock);
  for (const at::Tensor& source : sources) expected = expected + source;
  EXPECT_FALSE(AddAndFind(sources[140], sources, true));
  EXPECT_TRUE(sources[140].equal(expected));
  sources[3][9] = NAN;
  sources[149][8] = NAN;
  const NonFinite found = AddAndFind(sources[140], sources, true).value();
  EXPECT_EQ(found.source, 149);
  EXPECT_EQ(found.index, 8);
}

TEST(Kernels, BlocksOfSquaresAreAddedExactlyFromTheLeastFloatToTheLargest) {
  ExactSum expected;
  std::vector<at::Tensor> blocks;
  for (int exponent = -149; exponent < 128; ++exponent) {
    const float value = std::ldexp(std::nextafter(2.0f, 0.0f), exponent);
    for (const int64_t count : {int64_t{1}, kBlock}) {
      blocks.push_back(at::zeros(kBlock));
      // Each of a block's partial sums is exact: it has at most 16 equal terms of 48 bits.
      blocks.back().narrow(0, 0, count).fill_(value);
      expected.Add(static_cast<double>(value) * value * static_cast<double>(count));
    }
  }
  blocks.push_back(at::full(kBlock, 0x1p-149f));
  expected.Add(0x1p-291);
  EXPECT_EQ(SumOfSquares(blocks), expected);
}

TEST(Kernels, SquaresDoNotDependOnHowBlocksAreGrouped) {
  OnEveryTarget(true, [] {
    // Squares of these would overflow and underflow in fp32.
    const at::Tensor values =
        at::randn(kLength) * at::pow(10, at::randint(-30, 30, {kLength}, at::kFloat));
    const ExactSum whole = SumOfSquares({values});
    EXPECT_NEAR(whole.Value() / values.to(at::kDouble).square().sum().item<double>(), 1, 1e-13);
    EXPECT_EQ(SumOfSquares(values.split(77 * kBlock)), whole);

    for (const float bad : {INFINITY, -INFINITY, NAN}) {
      values[kLength - 1] = bad;
      EXPECT_FALSE(SumOfSquares({values}).finite());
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
        EXPECT_TRUE(Near(CrossEntropy(logits, targets), losses, 2e-6));
        EXPECT_TRUE(Near(CrossEntropy(logits, targets, Fp32(3)), losses, 2e-6));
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
        EXPECT_FALSE(
            std::isfinite(CrossEntropy(logits, at::zeros(1, at::kLong), Fp32(1)).item<float>()));
        EXPECT_FALSE(logits.isfinite().all().item<bool>());
      }
    }
    EXPECT_TRUE(Throws([] { CrossEntropy(at::ones({1, 4}), at::full(1, 4, at::kLong)); },
                       {"target 4 is not one of the 4 classes"}));
    return at::Tensor();
  });
}

TEST(Kernels, A16BitGradientGivesTheBitsOfItsFp32Copy) {
  OnEveryTarget(true, [] {
    const at::Tensor weights = at::randn(kLength);
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
      const at::Tensor narrow = at::randn(kLength).to(type);
      const at::Tensor wide = narrow.to(at::kFloat);
      EXPECT_EQ(SumOfSquares({narrow}).Value(), SumOfSquares({wide}).Value());
      const at::Tensor expected = weights.clone();
      const UpdateRule rule{.kind = UpdateRule::Kind::kPlainSgd, .step_size = 0.3f};
      Update(rule, {wide, expected});
      Update(rule, {narrow, weights});
      EXPECT_TRUE(weights.equal(expected));
    }
    return weights;
  });
}

// Small whole numbers, whose sums are exact. A 16-bit result must be rounded once.
TEST(Kernels, ProductsAreExactInEveryLayoutAndAcrossBlocks) {
  OnEveryTarget(false, [] {
    const at::NoGradGuard no_grad;
    const auto draw = [](int64_t rows, int64_t columns, at::ScalarType type, bool transposed) {
      const at::Tensor matrix = at::randint(-9, 10, {rows + 1, columns + 3}, type);
      return (transposed ? matrix.t().contiguous().t() : matrix).slice(0, 1).slice(1, 3);
    };
    for (const auto& [type, right_type] : {std::pair(at::kFloat, at::kFloat),
                                           {at::kFloat, at::kBFloat16},
                                           {at::kHalf, at::kHalf},
                                           {at::kBFloat16, at::kBFloat16}}) {
      if (type == at::kBFloat16 && !HasOwnProduct(at::empty(0, type))) continue;
      for (const auto& [m, k, n] :
           {std::array{1070, 5, 35}, {25, 790, 131}, {13, 170, 1030}, {1, 1, 1}, {2, 0, 2}}) {
        for (const int layouts : {0, 1, 2, 3}) {
          const at::Tensor left = draw(m, k, type, layouts / 2 == 1);
          const at::Tensor right = draw(k, n, right_type, layouts % 2 == 1);
          const at::Tensor exact = at::mm(left.to(at::kDouble), right.to(at::kDouble));
          const at::Tensor bias = draw(1, n, type, false)[0];
          EXPECT_TRUE(Multiply(left, right, bias).equal((exact + bias).to(type)));
          const at::Tensor room = at::full({m, n + 1}, NAN, type);
          MultiplyInto(room.narrow(1, 0, n), left, right, /*add=*/false);
          EXPECT_TRUE(room.narrow(1, 0, n).equal(exact.to(type)));
          EXPECT_TRUE(room.select(1, n).isnan().all().item<bool>());
        }
      }
    }
    return at::Tensor();
  });
}

TEST(Kernels, OwnProductsDoNotDependOnTheThreads) {
  RunProcesses(1, [](int) {
    const at::NoGradGuard no_grad;
    const at::Tensor left = at::randn({301, 500});
    const at::Tensor right = at::randn({500, 203}).to(at::kBFloat16);
    const at::Tensor alone = Multiply(left, right);
    EXPECT_TRUE(Near(alone, at::mm(left.to(at::kDouble), right.to(at::kDouble)), 1e-4));
    at::set_num_threads(3);
    EXPECT_TRUE(Multiply(left, right).equal(alone));
  });
}

TEST(Kernels, RoundToFp8AgreesWithLibTorchOnEveryHalfPrecisionNumber) {
  OnEveryTarget(false, [] {
    const at::Tensor all = at::arange(-32768, 32768, at::kInt).to(at::kShort).view(at::kHalf);
    const at::Tensor finite = all.masked_select(all.isfinite()).slice(0, 5);  // With a tail.
    for (const at::ScalarType type : {at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
      const float largest = type == at::kFloat8_e4m3fn ? 448 : 57344;
      for (const float past : {largest, largest / 0.3f, 0.0f}) {
        const float scale = largest / (past > 0 ? past : 65504);
        const RoundedToFp8 rounded =
            RoundToFp8(finite.unsqueeze(0), past, type, {}, NewFp8Findings(1, at::kCPU)[0]);
        const at::Tensor scaled = (finite.to(at::kFloat) * scale).clamp(-largest, largest);
        EXPECT_TRUE(rounded.values[0].equal(scaled.to(type).to(at::kFloat)));
        EXPECT_EQ(rounded.maximum.item<float>(), 65504);
        EXPECT_EQ(rounded.inverse_scale.item<float>(), 1 / scale);
        for (const float bad : {INFINITY, NAN}) {
          const RoundedToFp8 lost = RoundToFp8(at::tensor({1.0f, bad, 2.0f}).unsqueeze(0), past,
                                               type, {}, NewFp8Findings(1, at::kCPU)[0]);
          EXPECT_TRUE(std::isnan(lost.maximum.item<float>()));
          EXPECT_TRUE(std::isnan(lost.inverse_scale.item<float>()));
        }
      }
    }
    return at::Tensor();
  });
}

}  // namespace
}  // namespace zerod::kernels
