#ifndef ZEROD_MODELS_LM_EXAMPLES_H_
#define ZEROD_MODELS_LM_EXAMPLES_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace zerod {

// A micro-batch is its examples' tokens end to end, with no padding. An example attends to itself
// alone, and counts its positions from 0.
struct Examples {
  // Each token's, as a vector of int64.
  at::Tensor Positions(at::Device device) const;

  std::vector<int64_t> lengths;  // None is 0.
};

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_EXAMPLES_H_
