#include "engine/kernels/cpu/vector_loops.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

#include "engine/kernels/cpu/targets.h"
#include "engine/kernels/findings.h"
#include "engine/kernels/fp8_scale.h"
#include "engine/kernels/packed_moments.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/vector_loops.cc"
#include <hwy/foreach_target.h>
// The above comes first.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "engine/kernels/cpu/vectors-inl.h"

HWY_INLINE Vector Sign(Vector values) {
  return hn::IfThenZeroElse(hn::Eq(values, hn::Zero(Floats())),
                            hn::CopySign(hn::Set(Floats(), 1), values));
}

#define ZEROD_ARITHMETIC HWY_INLINE
#include "engine/kernels/arithmetic-inl.h"
#include "engine/kernels/fp8_arithmetic-inl.h"
#undef ZEROD_ARITHMETIC

template <typename T>
int64_t FindNonFinite(const SumArrays& arrays, int64_t begin) {
  int64_t fault = 0;
  for (int source = 0; source < arrays.count; ++source) {
    const Vector values = Load(static_cast<const T*>(arrays.sources[source]) + begin);
    const int64_t lane = hn::FindFirstTrue(Floats(), hn::Not(hn::IsFinite(values)));
    if (lane >= 0) fault = std::max(fault, FaultAt(begin + lane, arrays.first_source + source));
  }
  return fault;
}

template <typename T>
int64_t AddInOrderOf(const SumArrays arrays, Range range) {
  int64_t fault = 0;
  for (int64_t i = range.begin; i < range.end; i += kLanes) {
    Vector sum = Load(static_cast<const T*>(arrays.sources[0]) + i);
    if (!arrays.overwrite) sum = Load(arrays.sum + i) + sum;
    for (int source = 1; source < arrays.count; ++source) {
      sum = sum + Load(static_cast<const T*>(arrays.sources[source]) + i);
    }
    if (HWY_UNLIKELY(!hn::AllTrue(Floats(), hn::IsFinite(sum))) && fault == 0) {
      fault = FindNonFinite<T>(arrays, i);
    }
    Store(sum, arrays.sum + i);
  }
  return fault;
}

template <typename T>
HWY_INLINE Vector LoadAt(const void* array, int64_t index) {
  return Load(static_cast<const T*>(array) + index);
}

template <UpdateRule::Kind kKind, typename T>
void UpdateOf(const UpdateRule rule, const UpdateArrays arrays, Range range) {
  constexpr bool kHasFirst = UpdateRule::HasFirst(kKind);
  constexpr bool kHasSecond = UpdateRule::HasSecond(kKind);
  T* const weights = static_cast<T*>(arrays.weights);
  for (int64_t i = range.begin; i < range.end; i += kLanes) {
    Vector weight = Load(arrays.master + i);
    Vector first = kHasFirst ? Load(arrays.first + i) : hn::Zero(Floats());
    Vector second = kHasSecond ? Load(arrays.second + i) : hn::Zero(Floats());
    const Vector gradient = ZEROD_BY_TYPE(arrays.gradient_type, LoadAt, arrays.gradient, i);
    UpdateElement<kKind>(rule, Splat(), gradient, weight, first, second);
    Store(weight, arrays.master + i);
    if (kHasFirst) Store(first, arrays.first + i);
    if (kHasSecond) Store(second, arrays.second + i);
    if (weights != nullptr) Store(weight, weights + i);
  }
}

// The compiler vectorizes the loops over a block, here and for NF4.
HWY_INLINE void UnpackBlock(const uint16_t* codes, uint32_t tops, float* HWY_RESTRICT first,
                            float* HWY_RESTRICT second) {
  for (int i = 0; i < kBlock; ++i) {
    first[i] = FirstMoment(codes[i], tops);
    second[i] = SecondMoment(codes[i], tops);
  }
}

// Returns the tops.
HWY_INLINE uint32_t PackBlock(const float* first, const float* second, uint32_t salt,
                              uint16_t* HWY_RESTRICT codes) {
  int32_t levels[2][kBlock];
  Levels tops;
  for (int i = 0; i < kBlock; ++i) {
    levels[0][i] = LevelOf(first[i], salt);
    levels[1][i] = LevelOf(second[i], salt);
    tops.first = HWY_MAX(tops.first, levels[0][i]);
    tops.second = HWY_MAX(tops.second, levels[1][i]);
  }
  for (int i = 0; i < kBlock; ++i) {
    codes[i] = PackMoments({levels[0][i], levels[1][i]}, first[i] < 0, tops);
  }
  return PackTops(tops);
}

template <typename T>
void UpdatePacked(const UpdateRule& rule, const UpdateArrays arrays, Range range) {
  float first[kBlock];
  float second[kBlock];
  for (int64_t i = range.begin; i < range.end; i += kBlock) {
    UnpackBlock(arrays.codes + i, arrays.tops[i / kBlock], first, second);
    UpdateOf<UpdateRule::Kind::kAdam, T>(
        rule,
        {.gradient_type = arrays.gradient_type,
         .gradient = static_cast<const char*>(arrays.gradient) + i * BytesOf(arrays.gradient_type),
         .master = arrays.master + i,
         .first = first,
         .second = second,
         .weights = arrays.weights == nullptr ? nullptr : static_cast<T*>(arrays.weights) + i},
        {0, kBlock});
    arrays.tops[i / kBlock] = PackBlock(first, second, rule.salt, arrays.codes + i);
  }
}

void ConvertMomentsLoop(const UpdateArrays& arrays, Range range, bool unpack) {
  for (int64_t i = range.begin; i < range.end; i += kBlock) {
    uint32_t& tops = arrays.tops[i / kBlock];
    if (unpack) {
      UnpackBlock(arrays.codes + i, tops, arrays.first + i, arrays.second + i);
    } else {
      tops = PackBlock(arrays.first + i, arrays.second + i, /*salt=*/0, arrays.codes + i);
    }
  }
}

constexpr Nf4Levels kNf4;

HWY_INLINE void RoundRun(const float* values, uint32_t* codes, float& maximum) {
  // As integers, magnitudes have their order, and a NaN is the largest.
  int32_t largest = 0;
  for (int i = 0; i < kNf4Run; ++i) {
    largest = HWY_MAX(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  }
  maximum = std::bit_cast<float>(largest);
  const float scale = 1 / HWY_MAX(maximum, std::numeric_limits<float>::min());
  uint32_t nearest[kNf4Run] = {};
  for (int level = 1; level < 16; ++level) {
    const float middle = (kNf4.values[level - 1] + kNf4.values[level]) / 2;
    for (int i = 0; i < kNf4Run; ++i) nearest[i] += values[i] * scale > middle ? 1 : 0;
  }
  for (int word = 0; word < kNf4Run / 8; ++word) {
    codes[word] = 0;
    for (int i = 0; i < 8; ++i) codes[word] |= nearest[8 * word + i] << 4 * i;
  }
}

template <typename T>
void WidenNf4Of(const Nf4Arrays arrays, Range range) {
  static_assert(std::endian::native == std::endian::little);
  float pairs[256][2];
  for (int byte = 0; byte < 256; ++byte) {
    pairs[byte][0] = kNf4.values[byte % 16];
    pairs[byte][1] = kNf4.values[byte / 16];
  }
  for (int64_t begin = range.begin; begin < range.end; begin += kBlock) {
    const Nf4Block& block = arrays.blocks[begin / kBlock];
    const auto* bytes = reinterpret_cast<const uint8_t*>(block.codes);
    float levels[kBlock];
    for (int64_t i = 0; i < kBlock / 2; ++i) hwy::CopyBytes<8>(pairs[bytes[i]], levels + 2 * i);
    for (int64_t i = 0; i < kBlock; i += kLanes) {
      Store(Load(levels + i) * Splat()(block.maxima[i / kNf4Run]),
            static_cast<T*>(arrays.values) + begin + i);
    }
  }
}

void ConvertNf4Loop(const Nf4Arrays& arrays, Range range, bool widen) {
  if (widen) return ZEROD_BY_TYPE(arrays.type, WidenNf4Of, arrays, range);
  for (int64_t i = range.begin; i < range.end; i += kNf4Run) {
    Nf4Block& block = arrays.blocks[i / kBlock];
    RoundRun(static_cast<const float*>(arrays.values) + i, block.codes + i % kBlock / 8,
             block.maxima[i % kBlock / kNf4Run]);
  }
}

template <typename T>
void UpdateAnyKind(const UpdateRule& rule, const UpdateArrays& arrays, Range range) {
  using enum UpdateRule::Kind;
  if (arrays.codes != nullptr) return UpdatePacked<T>(rule, arrays, range);
  switch (rule.kind) {
    case kAdam:
      return UpdateOf<kAdam, T>(rule, arrays, range);
    case kMomentum:
      return UpdateOf<kMomentum, T>(rule, arrays, range);
    case kPlainSgd:
      return UpdateOf<kPlainSgd, T>(rule, arrays, range);
    case kLion:
      return UpdateOf<kLion, T>(rule, arrays, range);
    case kAdagrad:
      return UpdateOf<kAdagrad, T>(rule, arrays, range);
  }
}

template <typename T>
float CrossEntropyOf(const LogitArrays arrays, int64_t row, float* scratch) {
  T* const logits = static_cast<T*>(arrays.logits) + row * arrays.stride;
  const int64_t target = arrays.targets[row];
  const int64_t body = arrays.classes / kLanes * kLanes;
  const int64_t padded = body + kLanes;
  constexpr float kLowest = -std::numeric_limits<float>::infinity();

  for (int64_t i = body; i < padded; ++i) {
    scratch[i] = i < arrays.classes ? hwy::ConvertScalarTo<float>(logits[i]) : kLowest;
  }
  Vector largest = Load(scratch + body);
  for (int64_t i = 0; i < body; i += kLanes) {
    const Vector values = Load(logits + i);
    largest = hn::Max(largest, values);
    Store(values, scratch + i);
  }
  largest = hn::MaxOfLanes(Floats(), largest);
  const float target_logit = scratch[target] - hn::GetLane(largest);

  double total = 0;
  for (int64_t block = 0; block < padded; block += 8 * kBlock) {
    Vector sum = hn::Zero(Floats());
    for (int64_t i = block; i < std::min(padded, block + 8 * kBlock); i += kLanes) {
      const Vector power = ExpOrZero(Load(scratch + i) - largest, -80);
      sum = sum + power;
      Store(power, scratch + i);
    }
    total += hn::ReduceSum(Floats(), sum);
  }

  if (arrays.gradient_scale != nullptr) {
    scratch[target] = static_cast<float>(scratch[target] - total);
    const Vector factor = hn::Set(Floats(), static_cast<float>(*arrays.gradient_scale / total));
    for (int64_t i = 0; i < body; i += kLanes) Store(Load(scratch + i) * factor, logits + i);
    T tail[kLanes];
    Store(Load(scratch + body) * factor, tail);
    std::copy_n(tail, arrays.classes - body, logits + body);
  }
  return static_cast<float>(std::log(total) - target_logit);
}

template <typename T>
float RoundToFp8Of(const Fp8Arrays arrays, float scale, Range range) {
  float* const rounded = static_cast<float*>(arrays.values);
  const T* const source = static_cast<const T*>(arrays.source);
  const Splat splat;
  Vector maximum = hn::Zero(Floats());
  Vector zero_or_nan = hn::Zero(Floats());
  for (int64_t i = range.begin; i < range.end; i += kLanes) {
    const int64_t count = std::min(kLanes, range.end - i);
    T tail[kLanes] = {};
    if (count < kLanes) std::copy_n(source + i, count, tail);
    const Vector values = Load(count < kLanes ? tail : source + i);
    maximum = hn::Max(maximum, hn::Abs(values));
    zero_or_nan = zero_or_nan + values * splat(0);

    const Vector size = NearestFp8(arrays.e4m3, splat, hn::Abs(values) * splat(scale));
    hn::StoreN(hn::CopySign(size, values), Floats(), rounded + i, count);
  }
  return hn::ReduceMax(Floats(), maximum) + hn::ReduceSum(Floats(), zero_or_nan);
}

int64_t AddInOrderLoop(const SumArrays& arrays, Range range) {
  return ZEROD_BY_TYPE(arrays.source_type, AddInOrderOf, arrays, range);
}

// Eight partial sums, whatever the vector's width.
template <typename T>
void AddSquaresOf(const void* array, Range range, uint64_t* words) {
  const T* const values = static_cast<const T*>(array);
  const hn::CappedTag<double, 8> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  for (int64_t block = range.begin; block < range.end; block += kBlock) {
    double parts[8];
    for (size_t lane = 0; lane < 8; lane += hn::Lanes(doubles)) {
      auto part = hn::Zero(doubles);
      for (int64_t i = block; i < block + kBlock; i += 8) {
        const auto wide = hn::PromoteTo(doubles, Load(values + i + lane, floats));
        part = part + wide * wide;
      }
      hn::StoreU(part, doubles, parts + lane);
    }
    AddToSquareWords(((parts[0] + parts[1]) + (parts[2] + parts[3])) +
                         ((parts[4] + parts[5]) + (parts[6] + parts[7])),
                     words, 1);
  }
}

void AddSquaresLoop(const SquareArrays& arrays, Range range, uint64_t* words) {
  ZEROD_BY_TYPE(arrays.type, AddSquaresOf, arrays.values, range, words);
}

void UpdateLoop(const UpdateRule& rule, const UpdateArrays& arrays, Range range) {
  ZEROD_BY_TYPE(arrays.weights_type, UpdateAnyKind, rule, arrays, range);
}

float CrossEntropyLoop(const LogitArrays& arrays, int64_t row, float* scratch) {
  return ZEROD_BY_TYPE(arrays.type, CrossEntropyOf, arrays, row, scratch);
}

float RoundToFp8Loop(const Fp8Arrays& arrays, float scale, Range range) {
  return ZEROD_BY_TYPE(arrays.type, RoundToFp8Of, arrays, scale, range);
}

}  // namespace
}  // namespace zerod::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::kernels::cpu {

HWY_EXPORT(AddInOrderLoop);
HWY_EXPORT(AddSquaresLoop);
HWY_EXPORT(UpdateLoop);
HWY_EXPORT(ConvertMomentsLoop);
HWY_EXPORT(ConvertNf4Loop);
HWY_EXPORT(CrossEntropyLoop);
HWY_EXPORT(RoundToFp8Loop);

int64_t AddInOrder(const SumArrays& arrays, Range range) {
  return HWY_DYNAMIC_DISPATCH(AddInOrderLoop)(arrays, range);
}

void AddSquares(const SquareArrays& arrays, Range range, uint64_t* words) {
  HWY_DYNAMIC_DISPATCH(AddSquaresLoop)(arrays, range, words);
}

void Update(const UpdateRule& rule, const UpdateArrays& arrays, Range range) {
  HWY_DYNAMIC_DISPATCH(UpdateLoop)(rule, arrays, range);
}

void ConvertMoments(const UpdateArrays& arrays, Range range, bool unpack) {
  HWY_DYNAMIC_DISPATCH(ConvertMomentsLoop)(arrays, range, unpack);
}

void ConvertNf4(const Nf4Arrays& arrays, Range range, bool widen) {
  HWY_DYNAMIC_DISPATCH(ConvertNf4Loop)(arrays, range, widen);
}

float CrossEntropy(const LogitArrays& arrays, int64_t row, float* scratch) {
  return HWY_DYNAMIC_DISPATCH(CrossEntropyLoop)(arrays, row, scratch);
}

float RoundToFp8(const Fp8Arrays& arrays, float scale, Range range) {
  return HWY_DYNAMIC_DISPATCH(RoundToFp8Loop)(arrays, scale, range);
}

}  // namespace zerod::kernels::cpu
#endif  // HWY_ONCE
