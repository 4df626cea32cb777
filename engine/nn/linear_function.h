// The products behind zerod::Linear, for one layer or for several that read the same input.

#ifndef ZEROD_ENGINE_NN_LINEAR_FUNCTION_H_
#define ZEROD_ENGINE_NN_LINEAR_FUNCTION_H_

#include <ATen/core/Tensor.h>

#include <vector>

#include "zerod/linear.h"

namespace zerod {

// What zerod::Linear does to a matrix of rows, with anyone's weight. `bias` may be undefined.
at::Tensor ApplyLinear(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias,
                       WeightLayout layout);

// The outputs of `layers` side by side, from one product, in the type of `rows`. Their adapters add
// to it in place. All are a Linear or all an Fp8Linear, all have a bias or none, and if they are
// several, their layout is kOutIn. In FP8 their weights share a scale.
at::Tensor ApplyTogether(const std::vector<LinearImpl*>& layers, const at::Tensor& rows);

// Autocast's type if it is on, and otherwise that of `rows`. The weight must then have it too,
// unless it is frozen and narrower.
at::ScalarType TypeOfProduct(const at::Tensor& rows, const at::Tensor& weight);

// ApplyTogether()'s product for FP8 layers. `bias` may be undefined.
at::Tensor MultiplyInFp8(const std::vector<LinearImpl*>& layers, const at::Tensor& rows,
                         const at::Tensor& bias);

// One below the other: a view if they lie so in memory, and otherwise a copy. So the product, and
// with it the bits, do not depend on how the stage lays weights out.
at::Tensor Stacked(at::TensorList weights);
// The parts of such a matrix.
std::vector<at::Tensor> Unstacked(const at::Tensor& stacked, at::TensorList weights);

}  // namespace zerod

#endif  // ZEROD_ENGINE_NN_LINEAR_FUNCTION_H_
