// Activation checkpointing: less memory, for a second forward.

#ifndef ZEROD_RECOMPUTE_H_
#define ZEROD_RECOMPUTE_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "zerod/tensor_tree.h"

namespace zerod {
namespace internal {

using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;
std::vector<at::Tensor> RecomputeTensors(TensorFunction function,
                                         const std::vector<at::Tensor>& inputs);

// Moves the tensors out of `value`, which is then a frame for PutTensors().
template <bool kStrict, typename T>
std::vector<at::Tensor> TakeTensors(T& value, const at::Tensor& placeholder) {
  std::vector<at::Tensor*> slots;
  FindTensors<kStrict>(value, slots);
  std::vector<at::Tensor> tensors;
  tensors.reserve(slots.size());
  for (at::Tensor* slot : slots) tensors.push_back(std::exchange(*slot, placeholder));
  return tensors;
}

template <typename T>
T PutTensors(T frame, const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor*> slots;
  FindTensors<false>(frame, slots);
  for (size_t i = 0; i < slots.size(); ++i) *slots[i] = tensors[i];
  return frame;
}

at::Tensor Placeholder();

}  // namespace internal

// Returns `function(args...)`, but keeps only the arguments for backward, which runs `function`
// again with the same random numbers and autocast state. Inside an engine whose config has
// activation_checkpointing.cpu_checkpointing, they are kept in host memory.
//
// `function` is copied and outlives this call, so it must not capture locals by reference. It may
// use parameters and run units; any other tensor that needs a gradient must be an argument. It
// must not change its arguments, and its other effects (on batch norm's statistics) happen twice.
template <typename Function, typename... Args>
auto Recompute(Function function, Args... args) {
  using Result = std::decay_t<std::invoke_result_t<Function&, Args&...>>;
  const at::Tensor placeholder = internal::Placeholder();
  std::tuple<Args...> arguments(std::move(args)...);
  const std::vector<at::Tensor> inputs = internal::TakeTensors<false>(arguments, placeholder);
  auto frame = std::make_shared<std::optional<Result>>();
  const std::vector<at::Tensor> outputs = internal::RecomputeTensors(
      [function = std::move(function), arguments, frame,
       placeholder](const std::vector<at::Tensor>& tensors) mutable {
        auto filled = internal::PutTensors(arguments, tensors);
        return internal::TakeTensors<true>(frame->emplace(std::apply(function, filled)),
                                           placeholder);
      },
      inputs);
  return internal::PutTensors(**frame, outputs);
}

}  // namespace zerod

#endif  // ZEROD_RECOMPUTE_H_
