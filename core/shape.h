// A tensor's shape, for code that has no LibTorch.

#ifndef ZEROD_CORE_SHAPE_H_
#define ZEROD_CORE_SHAPE_H_

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>

namespace zerod {

inline int64_t ElementsOfShape(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

}  // namespace zerod

#endif  // ZEROD_CORE_SHAPE_H_
