// Whatever autograd saves of the input shares its storage. So that storage holds a recipe in place
// of its memory, and later takes over the new result's.

#include "engine/nn/recomputed_input.h"

#include <utility>
#include <vector>

namespace zerod {
namespace {

struct Recipe {
  static void Delete(void* recipe) { delete static_cast<Recipe*>(recipe); }
  static Recipe* Of(const at::Tensor& input) {
    return input.has_storage() ? input.storage().data_ptr().cast_context<Recipe>(&Delete) : nullptr;
  }

  std::function<at::Tensor()> make;
  bool comes_back;
  std::vector<std::function<void()>> waiting;
};

}  // namespace

void Forget(const at::Tensor& input, std::function<at::Tensor()> make, bool comes_back) {
  input.storage().set_data_ptr_noswap(
      {nullptr, new Recipe{std::move(make), comes_back}, &Recipe::Delete, input.device()});
}

void WhenRestored(const at::Tensor& input, bool may_wait, std::function<void()> use) {
  if (Recipe* const recipe = Recipe::Of(input)) {
    if (may_wait && recipe->comes_back) return recipe->waiting.push_back(std::move(use));
    const at::NoGradGuard no_grad;
    Restore(input, recipe->make());
  }
  use();
}

bool IsAwaited(const at::Tensor& input) {
  const Recipe* const recipe = Recipe::Of(input);
  return recipe != nullptr && !recipe->waiting.empty();
}

void Restore(const at::Tensor& input, const at::Tensor& values) {
  const std::vector<std::function<void()>> waiting = std::move(Recipe::Of(input)->waiting);
  input.storage().set_data_ptr_noswap(values.storage().set_data_ptr({}));
  for (const std::function<void()>& use : waiting) use();
}

}  // namespace zerod
