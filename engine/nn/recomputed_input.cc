// Whatever autograd saves of the input shares its storage. So that storage gives up its memory
// after forward, and takes over the new result's when backward reaches the first of the layers.

#include "engine/nn/recomputed_input.h"

#include <memory>
#include <utility>

#include "engine/torch_compat/autograd.h"

namespace zerod {
namespace {

struct Recipe {
  void Recompute() {
    const std::function<at::Tensor()> once = std::exchange(make, nullptr);
    if (const auto saved = storage.lock(); saved && once) {
      const at::NoGradGuard no_grad;
      saved->set_data_ptr_noswap(once().storage().set_data_ptr({}));
    }
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Gone if no layer saved it.
  std::function<at::Tensor()> make;                   // Null once it has been used.
};

}  // namespace

std::vector<at::Tensor> ApplyToRecomputed(std::function<at::Tensor()> make,
                                          const std::vector<LinearImpl*>& layers) {
  const at::Tensor input = make();
  std::vector<at::Tensor> outputs;
  outputs.reserve(layers.size());
  for (LinearImpl* layer : layers) outputs.push_back(layer->forward(input));
  // A recomputation's backward follows at once, so there it would save nothing.
  if (InBackward()) return outputs;

  const auto recipe =
      std::make_shared<Recipe>(input.storage().getWeakStorageImpl(), std::move(make));
  for (const at::Tensor& output : outputs) {
    if (output.grad_fn()) CallBeforeNode(*output.grad_fn(), [recipe] { recipe->Recompute(); });
  }
  input.storage().set_data_ptr_noswap({nullptr, input.device()});
  return outputs;
}

}  // namespace zerod
