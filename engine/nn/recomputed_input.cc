// Whatever autograd saves of the input shares its storage. So that storage gives up its memory
// after forward, and takes over the new result's when backward reaches the first of the layers.

#include "engine/nn/recomputed_input.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <memory>
#include <utility>

namespace zerod {
namespace {

namespace autograd = torch::autograd;

struct Recipe {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Gone if no layer saved it.
  std::function<at::Tensor()> make;                   // Null once it has been used.
};

class RemakeHook : public autograd::FunctionPreHook {
 public:
  explicit RemakeHook(std::shared_ptr<Recipe> recipe) : recipe_(std::move(recipe)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    const std::function<at::Tensor()> make = std::exchange(recipe_->make, nullptr);
    if (const auto storage = recipe_->storage.lock(); storage && make) {
      const at::NoGradGuard no_grad;
      storage->set_data_ptr_noswap(make().storage().set_data_ptr({}));
    }
    return gradients;
  }

 private:
  std::shared_ptr<Recipe> recipe_;
};

}  // namespace

std::vector<at::Tensor> ApplyToRecomputed(std::function<at::Tensor()> make,
                                          const std::vector<LinearImpl*>& layers) {
  const at::Tensor input = make();
  std::vector<at::Tensor> outputs;
  outputs.reserve(layers.size());
  for (LinearImpl* layer : layers) outputs.push_back(layer->forward(input));
  // A recomputation's backward follows at once, so there it would save nothing.
  if (autograd::get_current_graph_task_id() != -1) return outputs;

  const auto recipe =
      std::make_shared<Recipe>(input.storage().getWeakStorageImpl(), std::move(make));
  for (const at::Tensor& output : outputs) {
    if (output.grad_fn()) output.grad_fn()->add_pre_hook(std::make_unique<RemakeHook>(recipe));
  }
  input.storage().set_data_ptr_noswap({nullptr, input.device()});
  return outputs;
}

}  // namespace zerod
