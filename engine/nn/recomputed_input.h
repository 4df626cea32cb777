// Saves the memory of a linear layer's input by computing it again in backward.

#ifndef ZEROD_ENGINE_NN_RECOMPUTED_INPUT_H_
#define ZEROD_ENGINE_NN_RECOMPUTED_INPUT_H_

#include <ATen/core/Tensor.h>

#include <functional>

namespace zerod {

// Frees the memory of `input`, which nothing but zerod's linear layers may read from now on. It
// suits the result of a norm or an activation: one cheap pass, whose own input is kept anyway.
// `make` returns the same values in a new tensor.
//
// With `comes_back`, the backward of what made `input` calls Restore(), having written the values
// in a pass that it makes anyway. The layers' weights then get their gradients after that.
void Forget(const at::Tensor& input, std::function<at::Tensor()> make, bool comes_back = false);

// For a layer's backward, and for any tensor. Calls `use` once `input` has its values. Only if it
// `may_wait` can that be after this call.
void WhenRestored(const at::Tensor& input, bool may_wait, std::function<void()> use);

bool IsAwaited(const at::Tensor& input);
// Gives the memory of `values` to a forgotten `input`.
void Restore(const at::Tensor& input, const at::Tensor& values);

}  // namespace zerod

#endif  // ZEROD_ENGINE_NN_RECOMPUTED_INPUT_H_
