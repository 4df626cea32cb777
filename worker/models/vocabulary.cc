#include "worker/models/vocabulary.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <limits>

#include "worker/kernels/kernels.h"
#include "worker/kernels/products.h"
#include "zerod/layer_hooks.h"

namespace zerod {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The engine's buffer for a gradient, or else a new tensor for autograd.
struct GradientTarget {
  explicit GradientTarget(const at::Tensor& parameter) {
    const std::optional<GradientBuffer> claimed = ClaimGradientBuffer(parameter);
    if (!claimed) for_autograd = at::empty(parameter.sizes(), parameter.options());
    buffer = claimed.value_or(GradientBuffer{for_autograd, true});
  }

  GradientBuffer buffer;
  at::Tensor for_autograd;
};

struct Lookup : torch::autograd::Function<Lookup> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& ids, int64_t padding) {
    context->save_for_backward({weight, ids});
    context->saved_data["padding"] = padding;
    return at::embedding(weight, ids);
  }

  // Touches only the rows that were looked up, and sums a repeated token's in fp32.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [tokens, places] = at::_unique(saved[1].flatten(), true, true);
    const at::Tensor terms = gradients[0].flatten(0, -2).to(at::kFloat);
    const at::Tensor sums =
        terms.new_zeros({tokens.size(0), terms.size(1)}).index_add_(0, places, terms);
    sums.masked_fill_((tokens == context->saved_data["padding"].toInt()).unsqueeze(1), 0);

    const GradientTarget target(saved[0]);
    const at::Tensor& table = target.buffer.tensor;
    if (target.buffer.is_empty) table.zero_();
    table.index_copy_(0, tokens, sums.add_(table.index_select(0, tokens)).to(table.dtype()));
    return {target.for_autograd, {}, {}};
  }
};

// Calls `use(chunk's positions, their hidden states, their logits)` after the cross-entropy, and
// returns the summed loss.
template <typename Function>
at::Tensor ForEachChunk(const at::Tensor& hidden, const at::Tensor& weight,
                        const at::Tensor& targets, int64_t chunk_elements,
                        std::optional<float> gradient_scale, const Function& use) {
  at::Tensor loss = hidden.new_zeros({}, at::kDouble);
  const at::Tensor positions = (targets >= 0).nonzero().flatten();
  if (positions.numel() == 0) return loss;
  const int64_t most = std::max<int64_t>(1, chunk_elements / weight.size(0));
  const int64_t length = DivideUp(positions.numel(), DivideUp(positions.numel(), most));
  const at::Tensor room = hidden.new_empty({length, weight.size(0)});
  for (const at::Tensor& chunk : positions.split(length)) {
    const at::Tensor rows = hidden.index_select(0, chunk);
    const at::Tensor logits = room.narrow(0, 0, chunk.numel());
    kernels::MultiplyInto(logits, rows, weight.t(), /*add=*/false);
    loss += kernels::CrossEntropy(logits, targets.index_select(0, chunk), gradient_scale)
                .sum(at::kDouble);
    use(chunk, rows, logits);
  }
  return loss;
}

struct LateLoss : torch::autograd::Function<LateLoss> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& targets,
                            int64_t chunk_elements) {
    at::Tensor loss = hidden.new_full({}, std::numeric_limits<float>::quiet_NaN(), at::kFloat);
    context->save_for_backward({hidden, weight, targets});
    context->saved_data["loss"] = loss.tensor_data();
    context->saved_data["chunk_elements"] = chunk_elements;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    const at::Tensor hidden_gradient = at::zeros_like(saved[0]);
    std::optional<GradientTarget> target;
    if (context->needs_input_grad(1)) target.emplace(weight);

    context->saved_data["loss"].toTensor().copy_(ForEachChunk(
        saved[0], weight, saved[2], context->saved_data["chunk_elements"].toInt(),
        gradients[0].item<float>(),
        [&](const at::Tensor& chunk, const at::Tensor& rows, const at::Tensor& logit_gradient) {
          hidden_gradient.index_copy_(0, chunk, kernels::Multiply(logit_gradient, weight));
          if (!target) return;
          kernels::MultiplyInto(target->buffer.tensor, logit_gradient.t(), rows,
                                /*add=*/!std::exchange(target->buffer.is_empty, false));
        }));
    if (target && target->buffer.is_empty) target->buffer.tensor.zero_();
    return {hidden_gradient, target ? target->for_autograd : at::Tensor(), {}, {}};
  }
};

}  // namespace

Vocabulary::Vocabulary(int64_t tokens, int64_t width, std::optional<int64_t> padding)
    : weight_(register_parameter("weight", at::empty({tokens, width}))), padding_(padding) {}

at::Tensor Vocabulary::forward(const at::Tensor& ids) {
  return Lookup::apply(weight_, ids, padding_.value_or(-1));
}

at::Tensor Vocabulary::NextTokenLoss(const at::Tensor& hidden, const at::Tensor& targets) {
  const at::Tensor rows = hidden.flatten(0, -2);
  if (at::GradMode::is_enabled() && (rows.requires_grad() || weight_.requires_grad())) {
    return LateLoss::apply(rows, weight_, targets.flatten(), chunk_elements);
  }
  return ForEachChunk(rows, weight_, targets.flatten(), chunk_elements, std::nullopt,
                      [](const auto&...) {})
      .to(at::kFloat);
}

TokenEnds::TokenEnds(torch::nn::Module& model, torch::nn::Module& body,
                     const std::string& embedding_name, const ModelSpec& spec,
                     std::optional<int64_t> padding) {
  if (spec.tied_head) {
    tied_ = body.register_module(embedding_name,
                                 std::make_shared<Vocabulary>(spec.vocab, spec.hidden, padding));
  } else {
    embedding_ = body.register_module(embedding_name,
                                      MakeUnit<Vocabulary>(spec.vocab, spec.hidden, padding));
    head_ = model.register_module("lm_head", MakeUnit<Vocabulary>(spec.vocab, spec.hidden));
  }
}

at::Tensor TokenEnds::Embed(const at::Tensor& ids) const {
  return tied_ ? tied_->forward(ids) : embedding_->forward(ids);
}

at::Tensor TokenEnds::Logits(const at::Tensor& hidden) const {
  return tied_ ? tied_->Logits(hidden) : head_->Run([&] { return head_->Logits(hidden); });
}

at::Tensor TokenEnds::Loss(const at::Tensor& hidden, const at::Tensor& targets) const {
  if (tied_) return tied_->NextTokenLoss(hidden, targets);
  return head_->Run([&] { return head_->NextTokenLoss(hidden, targets); });
}

}  // namespace zerod
