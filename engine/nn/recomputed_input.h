// Saves the memory of a linear layer's input by computing it again in backward.

#ifndef ZEROD_ENGINE_NN_RECOMPUTED_INPUT_H_
#define ZEROD_ENGINE_NN_RECOMPUTED_INPUT_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "zerod/linear.h"

namespace zerod {

// Applies each layer to the result of `make`, and keeps that result out of memory until backward
// needs it, when `make` runs again. It suits a norm or an activation: one cheap pass, whose own
// input is kept anyway. `make` must return a new tensor, with the same bits each time.
std::vector<at::Tensor> ApplyToRecomputed(std::function<at::Tensor()> make,
                                          const std::vector<LinearImpl*>& layers);

}  // namespace zerod

#endif  // ZEROD_ENGINE_NN_RECOMPUTED_INPUT_H_
