// Each CUDA kernel against its CPU version, emulated and on a GPU: at odd sizes, at addresses
// that are not aligned, and between guards.

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <optional>
#include <ostream>
#include <vector>

#include "engine/device/device.h"
#include "engine/kernels/kernels.h"
#include "engine/kernels/layer_kernels.h"
#include "tests/engine/kernels/emulation.h"

namespace zerod::kernels {
namespace {

using Tensors = std::vector<at::Tensor>;

// Two results may be on either side of a rounding.
const std::pair<at::ScalarType, double> kTolerances[] = {
    {at::kFloat, 2e-5}, {at::kBFloat16, 0x1p-7 + 2e-5}, {at::kHalf, 0x1p-10 + 2e-5}};

struct Way {
  const char* name;
  bool gpu = false;
  bool narrow = false;  // See EmulatedGpu.
  // Each kernel runs once with all of its inputs aligned, or else once for each that is not.
  bool unaligned = false;
};

void PrintTo(const Way& way, std::ostream* out) { *out << way.name; }

class CudaParity : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    if (GetParam().gpu && ListGpus().gpus.empty()) GTEST_SKIP() << "there is no GPU";
    at::manual_seed(1);
  }

  // What `kernel` returns and leaves in its inputs is as on the CPU. A tolerance of 0 asks for the
  // same numbers.
  static void ExpectAsOnCpu(const Tensors& inputs, double tolerance,
                            const std::function<Tensors(const Tensors&)>& kernel) {
    const Tensors expected = Run(kernel, inputs, at::kCPU, std::nullopt);
    const Way& way = GetParam();
    std::optional<EmulatedGpu> emulated;
    if (!way.gpu) emulated.emplace(way.narrow);
    for (size_t input = 0; input < (way.unaligned ? inputs.size() : 1); ++input) {
      const Tensors actual = Run(kernel, inputs, way.gpu ? at::kCUDA : at::kCPU,
                                 way.unaligned ? std::optional(input) : std::nullopt);
      ASSERT_EQ(actual.size(), expected.size());
      for (size_t i = 0; i < actual.size(); ++i) {
        ASSERT_EQ(actual[i].sizes(), expected[i].sizes());
        EXPECT_TRUE(tolerance == 0 && !actual[i].is_floating_point()
                        ? actual[i].equal(expected[i])
                        : at::allclose(actual[i].to(at::kDouble), expected[i].to(at::kDouble),
                                       tolerance, tolerance, /*equal_nan=*/true))
            << "result " << i << " for " << inputs[0].dtype() << inputs[0].sizes() << ", run "
            << input;
      }
    }
  }

 private:
  // Returns the results, and then the inputs.
  static Tensors Run(const std::function<Tensors(const Tensors&)>& kernel, const Tensors& inputs,
                     at::Device device, std::optional<size_t> unaligned) {
    constexpr int64_t kGuard = 64;
    Tensors placed;
    Tensors guards;
    for (const at::Tensor& input : inputs) {
      const int64_t begin = kGuard + (placed.size() == unaligned ? input.element_size() : 0);
      const int64_t end = begin + input.numel() * input.element_size();
      const at::Tensor bytes =
          at::full(end + kGuard, kGuardByte, at::device(device).dtype(at::kByte));
      placed.push_back(
          bytes.slice(0, begin, end).view(input.scalar_type()).view(input.sizes()).copy_(input));
      guards.insert(guards.end(), {bytes.slice(0, 0, begin), bytes.slice(0, end)});
    }
    Tensors results = kernel(placed);
    results.insert(results.end(), placed.begin(), placed.end());
    for (at::Tensor& result : results) result = result.cpu();
    EXPECT_TRUE(at::cat(guards).eq(kGuardByte).all().item<bool>());
    return results;
  }

  GuardedMemory guarded_;
};

at::Tensor Words(const at::Tensor& beside, int64_t count) {
  return at::zeros(count, beside.options().dtype(at::kLong));
}

// Of any bits, so subnormals and huge numbers too.
at::Tensor AnyFiniteFloats(int64_t count) {
  return at::randint(INT32_MIN, INT32_MAX, {count}, at::kInt).view(at::kFloat).nan_to_num();
}

TEST_P(CudaParity, AddInOrderGivesTheSameBitsAndTheSameFault) {
  for (const auto& [type, tolerance] : kTolerances) {
    for (const int64_t blocks : {0, 1, 67}) {
      const Tensors terms = (at::randn({3, blocks * kBlock}) * 100).to(type).unbind();
      for (const bool overwrite : {false, true}) {
        if (blocks > 1 && overwrite) {
          terms[2][7001] = INFINITY;
          terms[1][7002] = NAN;
          terms[0][blocks * kBlock - 1] = -INFINITY;
        }
        ExpectAsOnCpu({terms[0], terms[1], terms[2], at::randn(blocks * kBlock)}, 0,
                      [&](const Tensors& t) {
                        const at::Tensor fault = Words(t[0], 1);
                        AddInOrder(t[3], std::span(t).first(3), overwrite, fault);
                        AddInOrder(t[3], std::span(t).first(1), false);
                        return Tensors{fault};
                      });
      }
    }
  }
}

TEST_P(CudaParity, AddInOrderFindsAFaultAmongManySourcesThatItOverwrites) {
  const at::Tensor sources = at::randn({70, kBlock});
  sources[69][5] = NAN;
  ExpectAsOnCpu({sources}, 0, [](const Tensors& t) {
    const at::Tensor fault = Words(t[0], 1);
    AddInOrder(t[0][66], t[0].unbind(), true, fault);
    return Tensors{fault};
  });
}

TEST_P(CudaParity, AddSquaresGivesTheSameBits) {
  for (const int64_t blocks : {0, 1, 127, 517}) {
    const at::Tensor sizes = at::exp2(at::randint(-149, 125, {blocks, 1}, at::kFloat));
    const at::Tensor values = at::randn({blocks, kBlock}) * sizes;
    if (blocks == 127) values[126][127] = NAN;
    const at::Tensor halves =
        at::randn({blocks, kBlock}).to(blocks == 1 ? at::kHalf : at::kBFloat16);
    ExpectAsOnCpu({values, halves}, 0, [](const Tensors& t) {
      const at::Tensor squares = Words(t[0], kSquareWords);
      AddSquares(t[0], squares);
      AddSquares(t[0], squares);
      const at::Tensor of_halves = Words(t[0], kSquareWords);
      AddSquares(t[1], of_halves);
      return Tensors{squares, of_halves};
    });
  }
}

TEST_P(CudaParity, AnUpdateOf8BitsGivesTheSameBits) {
  constexpr int64_t kLength = 27 * kBlock;
  const UpdateRule rule{UpdateRule::Kind::kAdam,
                        0.37f,
                        0,
                        0.999f,
                        0.013f,
                        0.9f,
                        0.1f,
                        0.95f,
                        0.05f,
                        1.7f,
                        1e-8f,
                        0,
                        0,
                        0,
                        77};
  for (const auto& [type, tolerance] : kTolerances) {
    const at::Tensor state = at::randn({4, kLength}) * at::exp2(at::randint(-24, 4, {kLength}));
    state.slice(1, 250, 400).zero_();
    const PackedMoments packed{at::empty(kLength, at::kShort),
                               at::empty(kLength / kBlock, at::kInt)};
    PackMoments(state[2], state[3].square(), packed);
    ExpectAsOnCpu(
        {state[0].to(type), state[1], packed.codes, packed.tops, at::zeros(kLength, type)}, 0,
        [&](const Tensors& t) {
          Update(rule, {t[0], t[1], {}, {}, t[4], {t[2], t[3]}});
          return Tensors();
        });
  }
}

TEST_P(CudaParity, WidenNf4GivesTheSameBits) {
  for (const int64_t length : {int64_t{0}, 53 * kBlock}) {
    const at::Tensor packed = at::empty(Nf4Bytes(length), at::kByte);
    RoundToNf4(at::randn(length), packed);
    for (const auto& [type, tolerance] : kTolerances) {
      ExpectAsOnCpu({packed.view(at::kInt), at::zeros(length, type)}, 0, [](const Tensors& t) {
        WidenNf4(t[0].view(at::kByte), t[1]);
        return Tensors();
      });
    }
  }
}

TEST_P(CudaParity, EveryUpdateGivesTheSameBits) {
  using enum UpdateRule::Kind;
  constexpr int64_t kLength = 27 * kBlock;
  for (const UpdateRule::Kind kind : {kAdam, kMomentum, kPlainSgd, kLion, kAdagrad}) {
    for (const auto& [type, tolerance] : kTolerances) {
      const bool plain = type == at::kHalf;
      const UpdateRule rule{
          kind, 0.37f, plain ? 0 : 0.01f, 0.999f, 0.013f, 0.9f, 0.1f, 0.95f, 0.05f,
          1.7f, 1e-8f, plain ? 0 : 0.9f,  0.83f,  0.17f};
      at::Tensor state = at::randn({4, kLength});
      state.slice(1, 0, 300).copy_(AnyFiniteFloats(1200).view({4, 300}) / 4);
      state.slice(1, 300, 310).zero_();
      ExpectAsOnCpu({state[0].to(kind == kLion ? at::kFloat : type), state[1], state[2],
                     state[3].abs(), at::zeros(kLength, type)},
                    0, [&](const Tensors& t) {
                      UpdateTensors tensors{t[0], t[1]};
                      if (UpdateRule::HasFirst(kind)) tensors.first_moment = t[2];
                      if (UpdateRule::HasSecond(kind)) tensors.second_moment = t[3];
                      if (kind != kPlainSgd || !plain) tensors.weights = t[4];
                      Update(rule, tensors);
                      return Tensors();
                    });
    }
  }
}

// Both layouts as floats, with the padding that a GPU adds; and the scalars.
Tensors Round(const at::Tensor& matrix, float past, at::ScalarType type) {
  const RoundedToFp8 rounded =
      RoundToFp8(matrix, past, type, {true, true}, NewFp8Findings(1, matrix.device())[0]);
  const at::Tensor values = rounded.values.to(at::kFloat);
  const at::Tensor transposed = rounded.transposed.defined()
                                    ? rounded.transposed.to(at::kFloat)
                                    : at::constant_pad_nd(values.t(), {0, -matrix.size(0) & 15});
  return {rounded.maximum, rounded.inverse_scale, values, transposed};
}

TEST_P(CudaParity, RoundToFp8GivesTheSameNumbersEitherWayRound) {
  const at::Tensor halves = at::arange(-32768, 32768, at::kInt).to(at::kShort).view(at::kHalf);
  for (const at::ScalarType fp8 : {at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    const auto round = [&](float past) {
      return [=](const Tensors& t) { return Round(t[0], past, fp8); };
    };
    const float largest = fp8 == at::kFloat8_e4m3fn ? kLargestE4m3 : kLargestE5m2;
    ExpectAsOnCpu({halves.nan_to_num().view({512, 128})}, 0, round(largest));
    for (const auto& [type, tolerance] : kTolerances) {
      for (const auto& [rows, columns] : {std::pair(0, 8), {1, 1}, {5, 13}, {259, 72}}) {
        const at::Tensor matrix = at::randn({rows, columns}).to(type);
        ExpectAsOnCpu({matrix}, 0, round(fp8 == at::kFloat8_e5m2 ? 0.0f : 2.3f));
      }
    }
  }
  for (const float bad : {INFINITY, NAN}) {
    const at::Tensor matrix = at::randn({300, 8});
    matrix[299][7] = bad;
    ExpectAsOnCpu({matrix}, 0, [](const Tensors& t) {
      const RoundedToFp8 rounded =
          RoundToFp8(t[0], 0, at::kFloat8_e5m2, {false, true}, NewFp8Findings(1, t[0].device())[0]);
      return Tensors{rounded.maximum, rounded.inverse_scale};
    });
  }
}

TEST_P(CudaParity, CrossEntropyAgreesAndKeepsOutOfTheGaps) {
  for (const auto& [type, tolerance] : kTolerances) {
    for (const auto& [rows, classes, stride] :
         {std::array<int64_t, 3>{1, 1, 1}, {5, 37, 41}, {2, 50257, 50304}}) {
      const at::Tensor room = (at::randn({rows, stride}) * 8).to(type);
      const at::Tensor targets = at::randint(classes, {rows}, at::kLong);
      targets[0] = classes - 1;
      if (classes > 1) room[0].slice(0, 0, 32).fill_(-INFINITY);
      ExpectAsOnCpu({room}, tolerance, [&](const Tensors& t) {
        const at::Tensor logits = t[0].narrow(1, 0, classes);
        const at::Tensor there = targets.to(logits.device());
        if (rows == 1) return Tensors{CrossEntropy(logits, there)};
        return Tensors{CrossEntropy(logits, there, at::full(1, 1000.0f).to(logits.device()) / 64)};
      });
    }
  }
}

TEST_P(CudaParity, NormsAgreeAtAnyWidth) {
  for (const auto& [type, tolerance] : kTolerances) {
    // Many rows to a warp; several warps to a row; and more than a block holds, in packs or not.
    const int too_wide = type == at::kFloat ? 2052 : type == at::kBFloat16 ? 4104 : 515;
    for (const auto& [rows, width] :
         {std::pair(0, 8), {1, 1}, {37, 13}, {70, 64}, {29, 768}, {2, too_wide}}) {
      if (GetParam().unaligned && width != 64) continue;
      const bool centred = (type == at::kBFloat16) == (rows % 2 == 0) || width == 768;
      const auto random = [&](at::IntArrayRef shape) { return at::randn(shape).to(type); };
      ExpectAsOnCpu({random({rows, width}) + 1, random({width}), random({width}),
                     random({rows, width}), random({rows, width})},
                    tolerance, [&](const Tensors& t) {
                      const at::Tensor addend = rows == 37 ? at::Tensor() : t[4];
                      const float offset = !centred && addend.defined() ? 1 : 0;
                      const Normalized normed = Normalize(
                          t[0], addend, t[1], centred ? t[2] : at::Tensor(), 0.1f, offset);
                      const NormGradients back = NormalizeBackward(t[3], addend, normed.sum, t[1],
                                                                   normed.moments, centred, offset);
                      return Tensors{normed.output, normed.sum,  normed.moments,
                                     back.input,    back.weight, centred ? back.bias : back.weight};
                    });
    }
  }
}

TEST_P(CudaParity, ActivationsAgree) {
  for (const auto& [type, tolerance] : kTolerances) {
    for (const auto& [rows, width] : {std::pair(0, 8), {3, 7}, {77, 80}}) {
      const auto random = [&](int64_t columns) {
        return (at::randn({rows, columns}) * 3).to(type);
      };
      const at::Tensor x = random(2L * width);
      if (rows > 0) x[0].slice(0, 0, 4).copy_(at::tensor({-300.0f, 300.0f, NAN, -INFINITY}));
      ExpectAsOnCpu(
          {x, random(width), random(2L * width), random(width)}, tolerance, [](const Tensors& t) {
            Tensors results = {Activate(kGeluTanh, false, t[0]), Activate(kSilu, true, t[0]),
                               ActivateBackward(kSilu, true, t[1], t[0], t[3]), t[3],
                               ActivateBackward(kGeluTanh, false, t[2], t[0], {})};
            // An input that is not finite may give either Inf or NaN.
            for (at::Tensor& result : results) result.masked_fill_(result.isinf(), NAN);
            return results;
          });
    }
  }
}

TEST_P(CudaParity, RotationsAgree) {
  for (const auto& [type, tolerance] : kTolerances) {
    for (const auto& [tokens, width] : {std::pair(0, 2), {5, 2}, {7, 24}, {67, 64}}) {
      ExpectAsOnCpu({at::randn({tokens, 3, width}).to(type), at::randn({tokens, width})}, tolerance,
                    [](const Tensors& t) {
                      const at::Tensor some = t[0].narrow(1, 1, 2);
                      const at::Tensor dense = some.new_empty(some.sizes());
                      Rotate(dense, some, t[1], true);
                      Rotate(some, some, t[1], false);
                      return Tensors{dense};
                    });
    }
  }
}

TEST_P(CudaParity, AddRowsGivesTheSameBits) {
  for (const auto& [type, tolerance] : kTolerances) {
    for (const auto& [count, width] : {std::pair(0, 8), {9, 3}, {300, 200}}) {
      const at::Tensor rows = at::randint(41, {count}, at::kLong);
      ExpectAsOnCpu({at::randn({41, width}).to(type), at::randn({count, width}).to(type)}, 0,
                    [&](const Tensors& t) {
                      AddRows(t[0], t[1],
                              {rows.const_data_ptr<int64_t>(), static_cast<size_t>(count)}, 7);
                      return Tensors();
                    });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Emulated, CudaParity,
    testing::Values(Way{"Wide"}, Way{.name = "Narrow", .narrow = true},
                    Way{.name = "Unaligned", .narrow = true, .unaligned = true}));
INSTANTIATE_TEST_SUITE_P(Gpu, CudaParity,
                         testing::Values(Way{.name = "Aligned", .gpu = true},
                                         Way{.name = "Unaligned", .gpu = true, .unaligned = true}));

}  // namespace
}  // namespace zerod::kernels
