// functorch's grad and vmap. LibTorch has their machinery, but its drivers are in Python.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_TRANSFORMS_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_TRANSFORMS_H_

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <utility>

namespace zerod {

using UnaryFunction = std::function<at::Tensor(const at::Tensor&)>;

inline std::pair<at::Tensor, at::Tensor> GradAndValue(const UnaryFunction& function,
                                                      const at::Tensor& x) {
  namespace ft = at::functorch;
  const int64_t level = ft::initAndPushDynamicLayer(ft::TransformType::Grad, std::nullopt,
                                                    std::nullopt, at::GradMode::is_enabled());
  const at::Tensor wrapped = ft::makeTensorWrapper(x, level).set_requires_grad(true);
  const at::Tensor value = function(wrapped);
  const at::Tensor gradient =
      torch::autograd::grad({value}, {wrapped}, {}, std::nullopt, /*create_graph=*/true)[0];
  ft::popDynamicLayerAndDeleteMetadata();
  return {ft::maybeGetTensorWrapper(gradient)->value(), ft::maybeGetTensorWrapper(value)->value()};
}

inline UnaryFunction Grad(const UnaryFunction& function) {
  return [=](const at::Tensor& x) { return GradAndValue(function, x).first; };
}

inline UnaryFunction Vmap(const UnaryFunction& function) {
  return [=](const at::Tensor& x) {
    namespace ft = at::functorch;
    const int64_t level =
        ft::initAndPushDynamicLayer(ft::TransformType::Vmap, x.size(0), ft::RandomnessType::Error);
    const at::Tensor result = function(ft::addBatchDim(x, 0, level));
    ft::popDynamicLayerAndDeleteMetadata();
    const ft::BatchedTensorImpl* batched = ft::maybeGetBatchedImpl(result);
    return batched->value().movedim(batched->bdim(), 0);
  };
}

}  // namespace zerod

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_TRANSFORMS_H_
