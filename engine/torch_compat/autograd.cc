#include "engine/torch_compat/autograd.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

namespace zerod {

namespace autograd = torch::autograd;

uint64_t NextNodeNumber() { return at::sequence_number::peek(); }

autograd::edge_list EdgesTo(const std::vector<at::Tensor>& inputs) {
  return autograd::collect_next_edges(inputs);
}

void SetGradFn(const at::Tensor& tensor, const NodePtr& node) {
  autograd::set_history(tensor, node);
}

void CallBeforeNode(Node& node, std::function<void()> function) {
  struct Hook : autograd::FunctionPreHook {
    autograd::variable_list operator()(const autograd::variable_list& gradients) override {
      function();
      return gradients;
    }
    std::function<void()> function;
  };
  auto hook = std::make_unique<Hook>();
  hook->function = std::move(function);
  node.add_pre_hook(std::move(hook));
}

NodePtr FindGradAccumulator(const at::Tensor& parameter) {
  return autograd::impl::try_get_grad_accumulator(parameter);
}

void SetGradAccumulator(const at::Tensor& parameter, const NodePtr& node) {
  autograd::impl::set_grad_accumulator(parameter,
                                       decltype(autograd::AutogradMeta::grad_accumulator_)(node));
}

bool HasGradHooks(const at::Tensor& parameter) { return !autograd::impl::hooks(parameter).empty(); }

void SetTensorName(const at::Tensor& tensor, const std::string& name) {
  autograd::impl::set_name(tensor, name);
}

void BumpVersion(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

bool InBackward() { return autograd::get_current_graph_task_id() != -1; }

bool BackwardWantsSomeInputs() {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && !wanted->empty();
}

bool BackwardCanNest() { return autograd::Engine::get_default_engine().is_checkpoint_valid(); }

void CallAfterBackward(std::function<void()> function) {
  autograd::Engine::get_default_engine().queue_callback(std::move(function));
}

}  // namespace zerod
