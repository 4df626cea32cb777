#include "zerod/recompute.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <unordered_set>

#include "absl/cleanup/cleanup.h"
#include "engine/check.h"
#include "engine/torch_compat/autograd.h"
#include "engine/zero/call_context.h"

namespace zerod::internal {
namespace {

namespace autograd = torch::autograd;

struct AutocastState {
  static AutocastState Current(at::DeviceType device) {
    return {device, at::autocast::is_autocast_enabled(device),
            at::autocast::get_autocast_dtype(device)};
  }
  void Apply() const {
    at::autocast::set_autocast_enabled(device, enabled);
    at::autocast::set_autocast_dtype(device, dtype);
  }

  at::DeviceType device;
  bool enabled;
  at::ScalarType dtype;
};

at::Tensor Leaf(const at::Tensor& tensor, bool requires_grad) {
  return tensor.detach().requires_grad_(requires_grad);
}

int64_t SumOfVersions(const std::vector<at::Tensor>& tensors) {
  int64_t sum = 0;
  for (const at::Tensor& tensor : tensors) sum += tensor._version();
  return sum;
}

// The second run's backward must end at its own inputs and at parameters.
void RequireClosedGraph(const std::vector<at::Tensor>& outputs, uint64_t first_node) {
  std::vector<Node*> todo;
  todo.reserve(outputs.size());
  for (const at::Tensor& output : outputs) todo.push_back(output.grad_fn().get());
  std::unordered_set<Node*> seen = {nullptr};
  while (!todo.empty()) {
    Node* node = todo.back();
    todo.pop_back();
    if (!seen.insert(node).second) continue;
    ZEROD_REQUIRE(node->sequence_nr() >= first_node,
                  "a function given to Recompute() uses a result of ", node->name(),
                  " that needs a gradient and is not one of its arguments. Pass it as one");
    for (const autograd::Edge& edge : node->next_edges()) todo.push_back(edge.function.get());
  }
}

class RecomputeNode : public Node {
 public:
  // All that the first run found, and the second must find again.
  struct Conditions {
    at::Device device;
    RandomState random_state;
    AutocastState autocast;
    CallContext context;
  };

  RecomputeNode(TensorFunction function, const std::vector<at::Tensor>& inputs,
                Conditions conditions)
      : Node(EdgesTo(inputs)), function_(std::move(function)), conditions_(std::move(conditions)) {
    for (const at::Tensor& input : inputs) {
      // The copy to pinned memory and the one back are in one stream, so the host need not wait.
      const at::Tensor kept = conditions_.context.save_on_host
                                  ? input.detach().to(at::kCPU, input.scalar_type(),
                                                      /*non_blocking=*/true, /*copy=*/true)
                                  : input.detach();
      inputs_.push_back({SavedVariable(kept, false), input.device()});
    }
  }

  std::string name() const override { return "RecomputeBackward"; }

  void release_variables() override {
    for (Input& input : inputs_) input.value.reset_data();
    function_ = nullptr;
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    ZEROD_REQUIRE(BackwardCanNest() && !at::GradMode::is_enabled(),
                  "Recompute() works under a plain backward, not autograd::grad or create_graph");
    ZEROD_REQUIRE(function_, "backward has already run through this Recompute()");
    std::vector<at::Tensor> inputs;
    inputs.reserve(inputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const at::Tensor kept = inputs_[i].value.unpack();
      inputs.push_back(Leaf(kept.to(inputs_[i].device, kept.scalar_type(), /*non_blocking=*/true),
                            next_edge(i).is_valid()));
    }

    std::vector<at::Tensor> outputs = RunAgain(inputs);
    std::erase_if(outputs, [](const at::Tensor& output) { return !output.requires_grad(); });
    ZEROD_REQUIRE(outputs.size() == gradients.size(),
                  "a function given to Recompute() returned other tensors the second time");
    autograd::variable_list roots;
    autograd::variable_list root_gradients;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!gradients[i].defined()) continue;
      roots.push_back(std::move(outputs[i]));
      root_gradients.push_back(std::move(gradients[i]));
    }
    if (!roots.empty()) autograd::backward(roots, root_gradients);

    for (at::Tensor& input : inputs) input = at::Tensor(input.grad());
    return inputs;
  }

 private:
  struct Input {
    SavedVariable value;
    at::Device device;
  };

  std::vector<at::Tensor> RunAgain(const std::vector<at::Tensor>& inputs) {
    const absl::Cleanup restore = [context = std::exchange(call_context, conditions_.context),
                                   autocast = AutocastState::Current(conditions_.device.type())] {
      call_context = context;
      autocast.Apply();
    };
    conditions_.autocast.Apply();
    const BorrowedGenerator generator(conditions_.device);
    conditions_.random_state.Restore();
    const at::AutoGradMode with_gradients(true);
    return function_(inputs);
  }

  TensorFunction function_;
  Conditions conditions_;
  std::vector<Input> inputs_;
};

}  // namespace

at::Tensor Placeholder() { return at::empty(0); }

std::vector<at::Tensor> RecomputeTensors(TensorFunction function,
                                         const std::vector<at::Tensor>& inputs) {
  if (!at::GradMode::is_enabled()) return function(inputs);
  const auto on_device = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  const at::Device device = on_device == inputs.end() ? call_context.device : on_device->device();
  RecomputeNode::Conditions conditions{device, RandomState(device),
                                       AutocastState::Current(device.type()), call_context};

  // The first run builds a graph too, and drops it. So it takes the same kernels as the second, and
  // as a run without Recompute(), and it shows which outputs need a gradient.
  const uint64_t first_node = NextNodeNumber();
  std::vector<at::Tensor> leaves;
  leaves.reserve(inputs.size());
  for (const at::Tensor& input : inputs) leaves.push_back(Leaf(input, input.requires_grad()));
  const absl::Cleanup restore = [was = std::exchange(call_context.will_be_recomputed, true)] {
    call_context.will_be_recomputed = was;
  };
  const int64_t versions = SumOfVersions(inputs);
  std::vector<at::Tensor> outputs = function(leaves);
  ZEROD_REQUIRE(
      SumOfVersions(inputs) == versions,
      "a function given to Recompute() changed an argument in place, so it cannot run again");
  RequireClosedGraph(outputs, first_node);

  const auto node = MakeNode<RecomputeNode>(std::move(function), inputs, std::move(conditions));
  for (at::Tensor& output : outputs) {
    if (!output.requires_grad()) continue;
    output = output.variable_data();
    SetGradFn(output, node);
  }
  return outputs;
}

}  // namespace zerod::internal
