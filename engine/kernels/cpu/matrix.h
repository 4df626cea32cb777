#ifndef ZEROD_ENGINE_KERNELS_CPU_MATRIX_H_
#define ZEROD_ENGINE_KERNELS_CPU_MATRIX_H_

#include <cstdint>

#include "core/shard_layout.h"
#include "engine/kernels/arrays.h"

namespace zerod::kernels::cpu {

// A view of raw memory. One of its strides is 1.
struct Matrix {
  Matrix Transposed() const { return {type, data, columns, rows, column_stride, row_stride}; }
  Matrix Rows(Range part) const {
    char* const first = static_cast<char*>(data) + part.begin * row_stride * BytesOf(type);
    return {type, first, part.size(), columns, row_stride, column_stride};
  }
  Matrix Columns(Range part) const { return Transposed().Rows(part).Transposed(); }

  Element type;
  void* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride = 1;
};

// Part `index` of [0, size), cut into `parts` that are nearly equal and begin on multiples of
// `unit`.
constexpr Range EvenPart(int64_t size, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = DivideUp(size, unit);
  return Range{units * index / parts * unit, units * (index + 1) / parts * unit}.Within({0, size});
}

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_ENGINE_KERNELS_CPU_MATRIX_H_
