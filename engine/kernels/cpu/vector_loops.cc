#include "engine/kernels/cpu/vector_loops.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "engine/kernels/cpu/targets.h"
#include "engine/kernels/findings.h"
#include "engine/kernels/fp8_scale.h"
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

template <typename T>
void UpdateAnyKind(const UpdateRule& rule, const UpdateArrays& arrays, Range range) {
  using enum UpdateRule::Kind;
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

float CrossEntropy(const LogitArrays& arrays, int64_t row, float* scratch) {
  return HWY_DYNAMIC_DISPATCH(CrossEntropyLoop)(arrays, row, scratch);
}

float RoundToFp8(const Fp8Arrays& arrays, float scale, Range range) {
  return HWY_DYNAMIC_DISPATCH(RoundToFp8Loop)(arrays, scale, range);
}

}  // namespace zerod::kernels::cpu
#endif  // HWY_ONCE
