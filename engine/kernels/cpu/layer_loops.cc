#include "engine/kernels/cpu/layer_loops.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "engine/kernels/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/layer_loops.cc"
#include <hwy/foreach_target.h>
// The above comes first.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "engine/kernels/cpu/vectors-inl.h"

HWY_INLINE Vector All(float value) { return hn::Set(Floats(), value); }

HWY_INLINE Vector Mean(Vector sums, int64_t count) {
  return hn::SumOfLanes(Floats(), sums) / All(static_cast<float>(count));
}

// Far out it is exactly zero, since a subnormal would slow the products that follow.
HWY_INLINE Vector Sigmoid(Vector x) {
  const Vector limit = All(50);
  const Vector power = hn::Exp(Floats(), hn::Clamp(hn::Neg(x), hn::Neg(limit), limit));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Neg(limit)), All(1) / (All(1) + power));
}

#define ZEROD_ARITHMETIC HWY_INLINE
#include "engine/kernels/layer_arithmetic-inl.h"
#undef ZEROD_ARITHMETIC

template <typename T>
void NormalizeRow(const NormArrays arrays, int64_t row) {
  const Range columns{0, arrays.width};
  const T* input = static_cast<const T*>(arrays.input) + row * arrays.width;
  T* const output = static_cast<T*>(arrays.output) + row * arrays.width;
  if (arrays.addend != nullptr) {
    const T* const addend = static_cast<const T*>(arrays.addend) + row * arrays.width;
    T* const both = static_cast<T*>(arrays.sum) + row * arrays.width;
    ForVectors(columns, [&](auto at) HWY_ATTR { at(both, at(input) + at(addend)); });
    input = both;
  }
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
       hn::MulAdd(Standardized(at(input), mean, scale),
                  at(static_cast<const T*>(arrays.weight)) + All(arrays.weight_offset), bias));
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
  const T* const addend = static_cast<const T*>(arrays.addend);
  float* const bias_sums = arrays.parts + arrays.width;
  const Vector offset = All(arrays.weight_offset);
  const Vector mean = All(arrays.moments[2 * row]);
  const Vector scale = All(arrays.moments[2 * row + 1]);
  Vector sum = All(0);
  Vector products = All(0);
  ForVectors(columns, [&](auto at) HWY_ATTR {
    const Vector normed = Standardized(at(input), mean, scale);
    const Vector weighted = at(gradient) * (at(weight) + offset);
    sum = sum + weighted;
    products = hn::MulAdd(weighted, normed, products);
    at(arrays.parts, hn::MulAdd(at(gradient), normed, at(arrays.parts)));
    at(bias_sums, at(gradient) + at(bias_sums));
  });
  const Vector shift = arrays.centred ? Mean(sum, arrays.width) : All(0);
  const Vector slope = Mean(products, arrays.width) * scale;
  ForVectors(columns, [&](auto at) HWY_ATTR {
    const Vector own = NormInputGradient(at(gradient) * (at(weight) + offset), at(input), mean,
                                         scale, shift, slope);
    at(output, addend == nullptr ? own : own + at(addend + row * arrays.width));
  });
}

template <typename T>
void NormalizeOf(const NormArrays& arrays, Range rows) {
  const auto function = arrays.gradient == nullptr ? NormalizeRow<T> : NormalizeRowBackward<T>;
  for (int64_t row = rows.begin; row < rows.end; ++row) function(arrays, row);
}

template <typename T>
void SumNormPartsOf(const NormArrays arrays, int64_t parts) {
  ForVectors({0, arrays.centred ? 2 * arrays.width : arrays.width}, [&](auto at) HWY_ATTR {
    Vector sum = All(0);
    for (int64_t part = 0; part < parts; ++part)
      sum = sum + at(arrays.parts + part * 2 * arrays.width);
    at(static_cast<T*>(arrays.sums), sum);
  });
}

template <typename T>
void ActivateOf(const ActivationArrays arrays, Range rows) {
  const int64_t width = arrays.width;
  const T* const input = static_cast<const T*>(arrays.input);
  const T* const gradient = static_cast<const T*>(arrays.gradient);
  T* const output = static_cast<T*>(arrays.output);
  T* const input_gradient = static_cast<T*>(arrays.input_gradient);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t start = row * width;
    const int64_t input_start = arrays.gated ? 2 * start : start;
    ForVectors({0, width}, [&](auto at) HWY_ATTR {
      Vector derivative;
      const Vector value =
          ActivateElement(arrays.unit, Splat(), at(input + input_start), derivative);
      const Vector factor = arrays.gated ? at(input + input_start + width) : All(1);
      if (output != nullptr) at(output + start, value * factor);
      if (gradient == nullptr) return;
      at(input_gradient + input_start, at(gradient + start) * derivative * factor);
      if (arrays.gated) at(input_gradient + input_start + width, at(gradient + start) * value);
    });
  }
}

template <typename T>
void RotateOf(const RotationArrays arrays, Range tokens) {
  const int64_t half = arrays.width / 2;
  for (int64_t head = tokens.begin * arrays.heads; head < tokens.end * arrays.heads; ++head) {
    const int64_t token = head / arrays.heads;
    const int64_t offset = head % arrays.heads * arrays.width;
    const float* const cos_sin = arrays.cos_sin + token * arrays.width;
    const T* const input =
        static_cast<const T*>(arrays.input) + token * arrays.input_stride + offset;
    T* const output = static_cast<T*>(arrays.output) + token * arrays.output_stride + offset;
    ForVectors({0, half}, [&](auto at) HWY_ATTR {
      Vector first = at(input);
      Vector second = at(input + half);
      RotatePair(at(cos_sin), at(cos_sin + half) * All(arrays.direction), first, second);
      at(output, first);
      at(output + half, second);
    });
  }
}

template <typename T>
void AddRowsOf(const RowArrays arrays, Range groups) {
  const T* const terms = static_cast<const T*>(arrays.terms);
  for (int64_t group = groups.begin; group < groups.end; ++group) {
    T* const row = static_cast<T*>(arrays.table) + arrays.rows[group] * arrays.width;
    ForVectors({0, arrays.width}, [&](auto at) HWY_ATTR {
      Vector sum = All(0);
      for (int64_t i = arrays.starts[group]; i < arrays.starts[group + 1]; ++i) {
        sum = sum + at(terms + arrays.places[i] * arrays.width);
      }
      at(row, sum + at(row));
    });
  }
}

void NormalizeLoop(const NormArrays& arrays, Range rows) {
  ZEROD_BY_TYPE(arrays.type, NormalizeOf, arrays, rows);
}

void SumNormPartsLoop(const NormArrays& arrays, int64_t parts) {
  ZEROD_BY_TYPE(arrays.type, SumNormPartsOf, arrays, parts);
}

void ActivateLoop(const ActivationArrays& arrays, Range rows) {
  ZEROD_BY_TYPE(arrays.type, ActivateOf, arrays, rows);
}

void RotateLoop(const RotationArrays& arrays, Range tokens) {
  ZEROD_BY_TYPE(arrays.type, RotateOf, arrays, tokens);
}

void AddRowsLoop(const RowArrays& arrays, Range groups) {
  ZEROD_BY_TYPE(arrays.type, AddRowsOf, arrays, groups);
}

}  // namespace
}  // namespace zerod::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::kernels::cpu {

HWY_EXPORT(NormalizeLoop);
HWY_EXPORT(SumNormPartsLoop);
HWY_EXPORT(ActivateLoop);
HWY_EXPORT(RotateLoop);
HWY_EXPORT(AddRowsLoop);

void Normalize(const NormArrays& arrays, Range rows) {
  HWY_DYNAMIC_DISPATCH(NormalizeLoop)(arrays, rows);
}

void SumNormParts(const NormArrays& arrays, int64_t parts) {
  HWY_DYNAMIC_DISPATCH(SumNormPartsLoop)(arrays, parts);
}

void Activate(const ActivationArrays& arrays, Range rows) {
  HWY_DYNAMIC_DISPATCH(ActivateLoop)(arrays, rows);
}

void Rotate(const RotationArrays& arrays, Range tokens) {
  HWY_DYNAMIC_DISPATCH(RotateLoop)(arrays, tokens);
}

void AddRows(const RowArrays& arrays, Range groups) {
  HWY_DYNAMIC_DISPATCH(AddRowsLoop)(arrays, groups);
}

}  // namespace zerod::kernels::cpu
#endif  // HWY_ONCE
