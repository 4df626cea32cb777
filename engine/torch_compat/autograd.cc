#include "engine/torch_compat/autograd.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "absl/cleanup/cleanup.h"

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

void BackwardOnThisThread(const at::Tensor& loss, const at::Tensor& seed, bool retain_graph) {
  const absl::Cleanup restore = [state = c10::AutogradState::get_tls_state()] {
    c10::AutogradState::set_tls_state(state);
  };
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  loss.backward(seed, retain_graph);
}

// Only that switches off forward-mode gradients too. Inference mode switches off everything.
bool InFunctionForward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

bool InBackward() { return autograd::get_current_graph_task_id() != -1; }

std::optional<uint64_t> RunningNodeNumber() {
  const auto node = autograd::get_current_node();
  return node ? std::optional(node->sequence_nr()) : std::nullopt;
}

bool BackwardWantsSomeInputs() {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && !wanted->empty();
}

bool BackwardCanNest() { return autograd::Engine::get_default_engine().is_checkpoint_valid(); }

void CallAfterBackward(std::function<void()> function) {
  autograd::Engine::get_default_engine().queue_callback(std::move(function));
}

}  // namespace zerod
