// The insides of autograd's graph and of its engine.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_AUTOGRAD_H_
#define ZEROD_ENGINE_TORCH_COMPAT_AUTOGRAD_H_

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "engine/torch_compat/version.h"

namespace zerod {

using torch::autograd::AccumulateGrad;
using torch::autograd::Node;
using torch::autograd::SavedVariable;

// A std::shared_ptr in older releases, and a c10::intrusive_ptr in newer ones.
using NodePtr = decltype(torch::autograd::Edge::function);

template <typename N, typename... Args>
NodePtr MakeNode(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, N>) {
    return c10::make_intrusive<N>(std::forward<Args>(args)...);
  } else {
    return std::make_shared<N>(std::forward<Args>(args)...);
  }
}

// Each node that this thread makes from now on has a sequence_nr() of at least this.
uint64_t NextNodeNumber();
torch::autograd::edge_list EdgesTo(const std::vector<at::Tensor>& inputs);
// Makes `tensor` the next output of `node`.
void SetGradFn(const at::Tensor& tensor, const NodePtr& node);
void CallBeforeNode(Node& node, std::function<void()> function);

// The node that takes a parameter's gradient. The parameter does not keep it alive.
NodePtr FindGradAccumulator(const at::Tensor& parameter);
void SetGradAccumulator(const at::Tensor& parameter, const NodePtr& node);
bool HasGradHooks(const at::Tensor& parameter);
void SetTensorName(const at::Tensor& tensor, const std::string& name);
// As if it had been changed in place.
void BumpVersion(const at::Tensor& tensor);

// Autograd would give a GPU's nodes to a thread of its own.
void BackwardOnThisThread(const at::Tensor& loss, const at::Tensor& seed, bool retain_graph);
// Whether this is the forward() of a Python autograd function, such as a reentrant checkpoint's.
bool InFunctionForward();
bool InBackward();
// The sequence_nr() of the node that backward is running, if there is one.
std::optional<uint64_t> RunningNodeNumber();
// Whether this thread's backward has a list of wanted inputs, as that of autograd::grad() has.
bool BackwardWantsSomeInputs();
// Whether a node may run a backward of its own.
bool BackwardCanNest();
void CallAfterBackward(std::function<void()> function);

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_AUTOGRAD_H_
