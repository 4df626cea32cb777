#include "worker/kernels/cpu/layer_loops.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "worker/kernels/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/layer_loops.cc"
#include <hwy/foreach_target.h>
// The above comes first.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/vectors-inl.h"

// One vector's worth of an array, at `index`.
struct Whole {
  template <typename T>
  HWY_INLINE Vector operator()(const T* array) const {
    return Load(array + index);
  }
  template <typename T>
  HWY_INLINE void operator()(T* array, Vector values) const {
    Store(values, array + index);
  }
  HWY_INLINE static Vector Only(Vector values) { return values; }

  int64_t index;
};

// The same for an array's last few elements. The other lanes are zero, and are not stored.
struct Tail {
  template <typename T>
  HWY_INLINE Vector operator()(const T* array) const {
    T lanes[kLanes] = {};
    std::copy_n(array + index, count, lanes);
    return Load(lanes);
  }
  template <typename T>
  HWY_INLINE void operator()(T* array, Vector values) const {
    T lanes[kLanes];
    Store(values, lanes);
    std::copy_n(lanes, count, array + index);
  }
  HWY_INLINE Vector Only(Vector values) const {
    return hn::IfThenElseZero(hn::FirstN(Floats(), count), values);
  }

  int64_t index;
  int64_t count;
};

template <typename Function>
HWY_INLINE void ForVectors(Range range, const Function& function) {
  int64_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) function(Whole{i});
  if (i < range.end) function(Tail{i, range.end - i});
}

HWY_INLINE Vector All(float value) { return hn::Set(Floats(), value); }

HWY_INLINE Vector Mean(Vector sums, int64_t count) {
  return hn::SumOfLanes(Floats(), sums) / All(static_cast<float>(count));
}

template <typename T>
void NormalizeRow(const NormArrays arrays, int64_t row) {
  const Range columns{0, arrays.width};
  const T* const input = static_cast<const T*>(arrays.input) + row * arrays.width;
  T* const output = static_cast<T*>(arrays.output) + row * arrays.width;
  Vector sum = All(0);
  if (arrays.centred) ForVectors(columns, [&](auto at) HWY_ATTR { sum = sum + at(input); });
  const Vector mean = Mean(sum, arrays.width);
  Vector squares = All(0);
  ForVectors(columns, [&](auto at) HWY_ATTR {
    const Vector deviation = at.Only(at(input) - mean);
    squares = hn::MulAdd(deviation, deviation, squares);
  });
  const Vector scale = All(1) / hn::Sqrt(Mean(squares, arrays.width) + All(arrays.eps));
  ForVectors(columns, [&](auto at) HWY_ATTR {
    const Vector bias = arrays.centred ? at(static_cast<const T*>(arrays.bias)) : All(0);
    at(output,
       hn::MulAdd((at(input) - mean) * scale, at(static_cast<const T*>(arrays.weight)), bias));
  });
  arrays.moments[2 * row] = hn::GetLane(mean);
  arrays.moments[2 * row + 1] = hn::GetLane(scale);
}

template <typename T>
void NormalizeRowBackward(const NormArrays arrays, int64_t row) {
  const Range columns{0, arrays.width};
  const T* const input = static_cast<const T*>(arrays.input) + row * arrays.width;
  const T* const gradient = static_cast<const T*>(arrays.gradient) + row * arrays.width;
  const T* const weight = static_cast<const T*>(arrays.weight);
  T* const output = static_cast<T*>(arrays.output) + row * arrays.width;
  float* const bias_sums = arrays.sums + arrays.width;
  const Vector mean = All(arrays.moments[2 * row]);
  const Vector scale = All(arrays.moments[2 * row + 1]);
  Vector sum = All(0);
  Vector products = All(0);
  ForVectors(columns, [&](auto at) HWY_ATTR {
    const Vector normed = (at(input) - mean) * scale;
    const Vector weighted = at(gradient) * at(weight);
    sum = sum + weighted;
    products = hn::MulAdd(weighted, normed, products);
    at(arrays.sums, hn::MulAdd(at(gradient), normed, at(arrays.sums)));
    at(bias_sums, at(gradient) + at(bias_sums));
  });
  const Vector shift = arrays.centred ? Mean(sum, arrays.width) : All(0);
  const Vector slope = Mean(products, arrays.width) * scale;
  ForVectors(columns, [&](auto at) HWY_ATTR {
    at(output, (at(gradient) * at(weight) - hn::MulAdd(at(input) - mean, slope, shift)) * scale);
  });
}

template <typename T>
void NormalizeOf(const NormArrays& arrays, Range rows) {
  const auto function = arrays.gradient == nullptr ? NormalizeRow<T> : NormalizeRowBackward<T>;
  for (int64_t row = rows.begin; row < rows.end; ++row) function(arrays, row);
}

// Far out it is exactly zero, since a subnormal would slow the products that follow.
HWY_INLINE Vector Sigmoid(Vector x) {
  const Vector limit = All(50);
  const Vector power = hn::Exp(Floats(), hn::Clamp(hn::Neg(x), hn::Neg(limit), limit));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Neg(limit)), All(1) / (All(1) + power));
}

template <typename T>
void ActivateOf(const ActivationArrays arrays, Range elements) {
  const T* const factor = static_cast<const T*>(arrays.factor);
  const T* const gradient = static_cast<const T*>(arrays.gradient);
  T* const output = static_cast<T*>(arrays.output);
  const Vector linear = All(arrays.unit.linear);
  const Vector cubic = All(arrays.unit.cubic);
  ForVectors(elements, [&](auto at) HWY_ATTR {
    const Vector x = at(static_cast<const T*>(arrays.input));
    const Vector curve = cubic * x * x;
    const Vector gate = Sigmoid((linear + curve) * x);
    const Vector value = x * gate;
    Vector result = value;
    if (gradient != nullptr) {
      const Vector slope = hn::MulAdd(All(3), curve, linear);
      result = at(gradient) * hn::MulAdd(value * (All(1) - gate), slope, gate);
      if (factor != nullptr) at(static_cast<T*>(arrays.factor_gradient), at(gradient) * value);
    }
    at(output, factor != nullptr ? result * at(factor) : result);
  });
}

template <typename T>
void RotateOf(const RotationArrays arrays, Range tokens) {
  const int64_t half = arrays.width / 2;
  for (int64_t head = tokens.begin * arrays.heads; head < tokens.end * arrays.heads; ++head) {
    const float* const turns = arrays.turns + head / arrays.heads * arrays.width;
    const T* const input = static_cast<const T*>(arrays.input) + head * arrays.width;
    T* const output = static_cast<T*>(arrays.output) + head * arrays.width;
    ForVectors({0, half}, [&](auto at) HWY_ATTR {
      const Vector cos = at(turns);
      const Vector sin = at(turns + half) * All(arrays.direction);
      const Vector first = at(input);
      const Vector second = at(input + half);
      at(output, hn::NegMulAdd(second, sin, first * cos));
      at(output + half, hn::MulAdd(first, sin, second * cos));
    });
  }
}

void NormalizeLoop(const NormArrays& arrays, Range rows) {
  ZEROD_BY_TYPE(arrays.type, NormalizeOf, arrays, rows);
}

void ActivateLoop(const ActivationArrays& arrays, Range elements) {
  ZEROD_BY_TYPE(arrays.type, ActivateOf, arrays, elements);
}

void RotateLoop(const RotationArrays& arrays, Range tokens) {
  ZEROD_BY_TYPE(arrays.type, RotateOf, arrays, tokens);
}

}  // namespace
}  // namespace zerod::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::kernels::cpu {

HWY_EXPORT(NormalizeLoop);
HWY_EXPORT(ActivateLoop);
HWY_EXPORT(RotateLoop);

void Normalize(const NormArrays& arrays, Range rows) {
  HWY_DYNAMIC_DISPATCH(NormalizeLoop)(arrays, rows);
}

void Activate(const ActivationArrays& arrays, Range elements) {
  HWY_DYNAMIC_DISPATCH(ActivateLoop)(arrays, elements);
}

void Rotate(const RotationArrays& arrays, Range tokens) {
  HWY_DYNAMIC_DISPATCH(RotateLoop)(arrays, tokens);
}

}  // namespace zerod::kernels::cpu
#endif  // HWY_ONCE
