#include "engine/nn/linear_function.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <optional>

#include "engine/check.h"
#include "engine/kernels/products.h"
#include "engine/nn/recomputed_input.h"
#include "engine/torch_compat/functorch.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/gradient_reducer.h"
#include "zerod/fp8.h"

namespace zerod {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Returns nothing if the gradient goes straight to the engine.
variable_list WeightGradients(at::TensorList weights, WeightLayout layout, const at::Tensor& rows,
                              const at::Tensor& output_gradient, bool may_wait) {
  const bool in_out = layout == WeightLayout::kInOut;
  const at::Tensor left = (in_out ? rows : output_gradient).t();
  const at::Tensor& right = in_out ? output_gradient : rows;
  const bool direct = !at::GradMode::is_enabled() && weights[0].dtype() == rows.dtype();
  variable_list gradients;
  if (const auto buffer = direct ? ClaimJointGradientBuffer(weights) : std::nullopt) {
    WhenRestored(rows, may_wait, [buffer = *buffer, left, right] {
      kernels::MultiplyInto(buffer.tensor, left, right, /*add=*/!buffer.is_empty);
    });
  } else {
    WhenRestored(rows, /*may_wait=*/false,
                 [&] { gradients = Unstacked(kernels::Multiply(left, right), weights); });
  }
  return gradients;
}

// rows × the stacked weights, plus `addend`. With no `column` that is a bias. With one it is a
// matrix, which gets the product added in place from that column on, and is returned.
struct LinearFunction : torch::autograd::Function<LinearFunction> {
  // `rows` and `addend` have the type to compute in. The weights are cast anew for each use.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            at::TensorList weights, const std::optional<at::Tensor>& addend,
                            WeightLayout layout, std::optional<int64_t> column) {
    const NoAutocast no_autocast;
    variable_list saved = weights.vec();
    saved.push_back(std::ranges::any_of(weights, &at::Tensor::requires_grad) ? rows : at::Tensor());
    context->save_for_backward(saved);
    context->saved_data["layout"] = static_cast<int64_t>(layout);
    context->saved_data["has_addend"] = addend.has_value();
    context->saved_data["column"] = column;
    const at::Tensor right = RightSide(weights, layout);
    if (!column) return kernels::Multiply(rows, right, addend.value_or(at::Tensor()));
    context->mark_dirty({addend.value()});
    kernels::MultiplyInto(addend->narrow(1, *column, right.size(1)), rows, right, /*add=*/true);
    return *addend;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const size_t count = saved.size() - 1;
    const at::TensorList weights(saved.data(), count);
    const auto layout = static_cast<WeightLayout>(context->saved_data["layout"].toInt());
    const auto column = context->saved_data["column"].toOptional<int64_t>();
    const at::Tensor gradient =
        column ? gradients[0].narrow(1, *column, RightSide(weights, layout).size(1)) : gradients[0];

    variable_list result(count + 4);
    if (context->needs_input_grad(0)) {
      result[0] = kernels::Multiply(gradient, RightSide(weights, layout).t());
    }
    bool trains = false;
    for (size_t i = 1; i <= count; ++i) trains = trains || context->needs_input_grad(i);
    if (trains) {
      std::ranges::copy(
          WeightGradients(weights, layout, saved.back(), gradient, context->needs_input_grad(0)),
          result.begin() + 1);
    }
    if (context->saved_data["has_addend"].toBool() && context->needs_input_grad(count + 1)) {
      result[count + 1] = column ? gradients[0] : gradient.sum(0);
    }
    return result;
  }

  static at::Tensor RightSide(at::TensorList weights, WeightLayout layout) {
    return layout == WeightLayout::kInOut ? Stacked(weights) : Stacked(weights).t();
  }
};

at::Tensor Product(const at::Tensor& rows, at::TensorList weights, const at::Tensor& bias,
                   WeightLayout layout) {
  return LinearFunction::apply(
      rows, weights, bias.defined() ? std::optional(bias.to(rows.scalar_type())) : std::nullopt,
      layout, std::optional<int64_t>());
}

// The output of each adapter's first factor, scaled. With no dropout they have one input, too.
variable_list Narrowed(const std::vector<LinearImpl*>& layers, const at::Tensor& rows) {
  variable_list parts;
  variable_list weights;
  std::vector<int64_t> ranks;
  const LinearImpl::Adapter& first = layers[0]->adapter.value();
  for (const LinearImpl* layer : layers) {
    const LinearImpl::Adapter& adapter = layer->adapter.value();
    TORCH_CHECK(adapter.scale == first.scale && adapter.dropout == first.dropout);
    weights.push_back(adapter.a->weight);
    ranks.push_back(adapter.a->options.out_features());
    if (adapter.dropout == 0 || !layer->is_training()) continue;
    parts.push_back(adapter.a->forward(at::dropout(rows, adapter.dropout, true)) * adapter.scale);
  }
  if (!parts.empty()) return parts;
  const at::Tensor all = Product(rows, weights, {}, WeightLayout::kOutIn) * first.scale;
  return ranks.size() == 1 ? variable_list{all} : all.split_with_sizes(ranks, 1);
}

}  // namespace

at::Tensor Stacked(at::TensorList weights) {
  const at::Tensor& first = weights[0];
  if (weights.size() == 1) return first;
  int64_t end = first.storage_offset();
  for (const at::Tensor& weight : weights) {
    if (at::GradMode::is_enabled() || !weight.is_alias_of(first) || !weight.is_contiguous() ||
        weight.storage_offset() != end) {
      return at::cat(weights);
    }
    end += weight.numel();
  }
  return first.as_strided({(end - first.storage_offset()) / first.size(1), first.size(1)},
                          {first.size(1), 1});
}

variable_list Unstacked(const at::Tensor& stacked, at::TensorList weights) {
  if (weights.size() == 1) return {stacked};
  std::vector<int64_t> rows;
  for (const at::Tensor& weight : weights) rows.push_back(weight.size(0));
  return stacked.split_with_sizes(rows);
}

at::Tensor ApplyLinear(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias,
                       WeightLayout layout) {
  // A C++ autograd function cannot run under functorch. A transform's graph may also be
  // differentiated again, outside any unit, so it gets a weight of its own.
  if (InsideTransform()) {
    return at::linear(rows, LinearFunction::RightSide(weight.clone(), layout).t(), bias);
  }
  return Product(rows.to(TypeOfProduct(rows, weight)), weight, bias, layout);
}

at::ScalarType TypeOfProduct(const at::Tensor& rows, const at::Tensor& weight) {
  const at::DeviceType device = rows.device().type();
  if (at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(rows, device)) {
    return at::autocast::get_autocast_dtype(device);
  }
  const bool widens =
      rows.scalar_type() == at::kFloat && weight.element_size() == 2 && !weight.requires_grad();
  ZEROD_REQUIRE(rows.dtype() == weight.dtype() || widens, "a linear layer of ", weight.dtype(),
                " was given an input of ", rows.dtype());
  return rows.scalar_type();
}

at::Tensor ApplyTogether(const std::vector<LinearImpl*>& layers, const at::Tensor& rows) {
  const WeightLayout layout = layers.at(0)->layout;
  TORCH_CHECK(layers.size() == 1 || layout == WeightLayout::kOutIn);
  variable_list weights;
  variable_list biases;
  std::vector<LinearImpl*> adapted;
  std::vector<int64_t> columns;  // Where each of those begins.
  int64_t column = 0;
  for (LinearImpl* layer : layers) {
    weights.push_back(layer->weight);
    if (layer->bias.defined()) biases.push_back(layer->bias);
    if (layer->adapter) {
      adapted.push_back(layer);
      columns.push_back(column);
    }
    column += layer->options.out_features();
  }
  const at::Tensor bias = biases.empty()       ? at::Tensor()
                          : biases.size() == 1 ? biases[0]
                                               : at::cat(biases);
  at::Tensor output = layers[0]->as<Fp8LinearImpl>() != nullptr
                          ? MultiplyInFp8(layers, rows, bias)
                          : Product(rows, weights, bias, layout);
  if (adapted.empty()) return output;
  const variable_list narrow = Narrowed(adapted, rows);
  for (size_t i = 0; i < adapted.size(); ++i) {
    output = LinearFunction::apply(narrow[i], at::TensorList(adapted[i]->adapter->b->weight),
                                   std::optional(output), WeightLayout::kOutIn,
                                   std::optional(columns[i]));
  }
  return output;
}

}  // namespace zerod
