#ifndef ZEROD_ENGINE_NN_LINEAR_FUNCTION_H_
#define ZEROD_ENGINE_NN_LINEAR_FUNCTION_H_

#include <ATen/core/Tensor.h>

#include "zerod/linear.h"

namespace zerod {

// What zerod::Linear does to a matrix of rows, with anyone's weight. `bias` may be undefined.
at::Tensor ApplyLinear(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias,
                       WeightLayout layout);

}  // namespace zerod

#endif  // ZEROD_ENGINE_NN_LINEAR_FUNCTION_H_
