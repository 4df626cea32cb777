#include "engine/torch_compat/functorch.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>

namespace zerod {

bool InsideTransform() { return at::functorch::maybeCurrentDynamicLayer().has_value(); }

std::vector<at::Tensor> UnwrapTransforms(const at::Tensor& tensor) {
  std::vector<at::Tensor> layers = {tensor};
  while (true) {
    if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(layers.back())) {
      layers.push_back(wrapper->value());
    } else if (const auto* batched = at::functorch::maybeGetBatchedImpl(layers.back())) {
      layers.push_back(batched->value());
    } else {
      return layers;
    }
  }
}

}  // namespace zerod
