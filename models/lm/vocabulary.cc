#include "models/lm/vocabulary.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "core/chunk_sizes.h"
#include "engine/kernels/kernels.h"
#include "engine/kernels/layer_kernels.h"
#include "engine/kernels/products.h"
#include "engine/kernels/upload.h"
#include "models/lm/layers.h"
#include "zerod/layer_hooks.h"

namespace zerod {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

using Chunking = Vocabulary::Chunking;

// A GPU needs thousands of rows to fill its cores, and to make up for each chunk's pass over the
// table's gradient. With an odd side, such as GPT-2's 50257, cuBLAS cannot use its fastest kernels.
constexpr Chunking kOnCpu{kCpuLogitChunk, 1};
constexpr Chunking kOnGpu{int64_t{1} << 28, 64};

at::Tensor OnHost(const at::Tensor& ids) { return ids.to(at::kCPU, at::kLong).contiguous(); }

std::span<const int64_t> Numbers(const at::Tensor& on_host) {
  return {on_host.const_data_ptr<int64_t>(), static_cast<size_t>(on_host.numel())};
}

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
    for (const int64_t id : Numbers(ids)) {
      TORCH_CHECK(id >= 0 && id < weight.size(0), "id ", id, " is not one of the table's ",
                  weight.size(0));
    }
    context->save_for_backward({weight, ids});
    context->saved_data["padding"] = padding;
    return at::embedding(weight, kernels::Upload(Numbers(ids), weight.device()).view(ids.sizes()));
  }

  // Touches only the rows that were looked up, and sums a repeated token's in fp32.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const GradientTarget target(saved[0]);
    if (target.buffer.is_empty) target.buffer.tensor.zero_();
    kernels::AddRows(target.buffer.tensor, gradients[0].contiguous(), Numbers(saved[1]),
                     context->saved_data["padding"].toInt());
    return {target.for_autograd, {}, {}};
  }
};

// Calls `use(part)` for each range of tokens that has products of its own, the small one first.
template <typename Function>
void ForEachPart(int64_t tokens, Chunking chunking, const Function& use) {
  const int64_t aligned = tokens / chunking.alignment * chunking.alignment;
  for (const Range part : {Range{aligned, tokens}, Range{0, aligned}}) {
    if (!part.empty()) use(part);
  }
}

at::Tensor Part(const at::Tensor& tensor, int64_t dimension, Range part) {
  return tensor.narrow(dimension, part.begin, part.size());
}

// Rows that replace some of a table's. Both tensors are undefined if there are none.
struct OwnRows {
  at::Tensor ids;
  at::Tensor rows;
};

// Calls `use(chunk's positions, their hidden states, their logits)` after the cross-entropy, and
// returns the summed loss.
template <typename Function>
at::Tensor ForEachChunk(const at::Tensor& hidden, const at::Tensor& weight, const OwnRows& own,
                        std::span<const int64_t> targets, Chunking chunking,
                        const at::Tensor& gradient_scale, const Function& use) {
  const int64_t tokens = weight.size(0);
  std::vector<int64_t> chosen;  // The positions that have a target, and then those targets.
  for (int64_t position = 0; position < std::ssize(targets); ++position) {
    if (targets[position] >= 0) chosen.push_back(position);
  }
  const int64_t count = std::ssize(chosen);
  for (int64_t i = 0; i < count; ++i) chosen.push_back(targets[chosen[i]]);

  at::Tensor loss = hidden.new_zeros({}, at::kDouble);
  if (count == 0) return loss;
  const at::Tensor uploaded = kernels::Upload<int64_t>(chosen, hidden.device());
  const int64_t most = std::max<int64_t>(1, chunking.elements / tokens);
  const auto aligned = [&](int64_t size) {
    return DivideUp(size, chunking.alignment) * chunking.alignment;
  };
  const int64_t length = std::min({aligned(DivideUp(count, DivideUp(count, most))), most, count});
  const at::Tensor room = hidden.new_empty({length, aligned(tokens)}).narrow(1, 0, tokens);
  for (int64_t begin = 0; begin < count; begin += length) {
    const int64_t size = std::min(length, count - begin);
    const at::Tensor rows = hidden.index_select(0, uploaded.narrow(0, begin, size));
    const at::Tensor logits = room.narrow(0, 0, size);
    ForEachPart(tokens, chunking, [&](Range part) {
      kernels::MultiplyInto(Part(logits, 1, part), rows, Part(weight, 0, part).t(), /*add=*/false);
    });
    if (own.rows.defined()) logits.index_copy_(1, own.ids, rows.mm(own.rows.t()));
    loss += kernels::CrossEntropy(logits, uploaded.narrow(0, count + begin, size), gradient_scale)
                .sum(at::kDouble);
    use(std::span(chosen).subspan(begin, size), rows, logits);
  }
  return loss;
}

struct LateLoss : torch::autograd::Function<LateLoss> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& targets, Chunking chunking,
                            const std::optional<at::Tensor>& own_ids,
                            const std::optional<at::Tensor>& own_rows) {
    at::Tensor loss = hidden.new_full({}, std::numeric_limits<float>::quiet_NaN(), at::kFloat);
    context->save_for_backward(
        {hidden, weight, targets, own_ids.value_or(at::Tensor()), own_rows.value_or(at::Tensor())});
    context->saved_data["loss"] = loss.tensor_data();
    context->saved_data["elements"] = chunking.elements;
    context->saved_data["alignment"] = chunking.alignment;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    const at::Tensor hidden_gradient = at::zeros(saved[0].sizes(), saved[0].options());
    std::optional<GradientTarget> target;
    if (context->needs_input_grad(1)) target.emplace(weight);
    const OwnRows own{saved[3], saved[4]};
    const at::Tensor own_gradient = own.rows.defined() ? at::zeros_like(own.rows) : at::Tensor();

    const Chunking chunking{context->saved_data["elements"].toInt(),
                            context->saved_data["alignment"].toInt()};
    const auto use = [&](std::span<const int64_t> positions, const at::Tensor& rows,
                         const at::Tensor& logit_gradient) {
      const at::Tensor rows_gradient = at::empty_like(rows);
      bool add = own.rows.defined();
      if (add) {
        const at::Tensor columns = logit_gradient.index_select(1, own.ids);
        logit_gradient.index_fill_(1, own.ids, 0);
        kernels::MultiplyInto(rows_gradient, columns, own.rows, /*add=*/false);
        kernels::MultiplyInto(own_gradient, columns.t(), rows, /*add=*/true);
      }
      ForEachPart(weight.size(0), chunking, [&](Range part) {
        const at::Tensor columns = Part(logit_gradient, 1, part);
        kernels::MultiplyInto(rows_gradient, columns, Part(weight, 0, part),
                              std::exchange(add, true));
        if (!target) return;
        kernels::MultiplyInto(Part(target->buffer.tensor, 0, part), columns.t(), rows,
                              /*add=*/!target->buffer.is_empty);
      });
      if (target) target->buffer.is_empty = false;
      kernels::AddRows(hidden_gradient, rows_gradient, positions, /*skipped_row=*/-1);
    };
    context->saved_data["loss"].toTensor().copy_(
        ForEachChunk(saved[0], weight, own, Numbers(saved[2]), chunking, gradients[0], use));
    if (target && target->buffer.is_empty) target->buffer.tensor.zero_();
    return {hidden_gradient, target ? target->for_autograd : at::Tensor(), {}, {}, {},
            own_gradient};
  }
};

}  // namespace

Vocabulary::Vocabulary(int64_t tokens, int64_t width, std::optional<int64_t> padding,
                       const std::set<int32_t>& own_rows)
    : weight_(register_parameter("weight", at::empty({tokens, width}))),
      padding_(padding),
      own_ids_(own_rows.begin(), own_rows.end()) {
  if (own_ids_.empty()) return;
  own_rows_ =
      Scope(*this, "token_adapter")
          .register_parameter("trainable_tokens_delta", at::empty({std::ssize(own_ids_), width}));
}

at::Tensor Vocabulary::forward(const at::Tensor& ids) {
  const at::Tensor on_host = OnHost(ids);
  at::Tensor rows = Lookup::apply(weight_, on_host, padding_.value_or(-1));
  if (own_ids_.empty()) return rows;
  const at::Tensor own = at::tensor(own_ids_);
  const at::Tensor places = at::searchsorted(own, on_host).clamp_max(own.numel() - 1);
  const at::Tensor is_own = own.take(places).eq(on_host).to(at::kLong);
  return at::where(kernels::Upload(Numbers(is_own), rows.device()).view_as(ids).unsqueeze(-1) != 0,
                   Lookup::apply(own_rows_, places, -1), rows);
}

at::Tensor Vocabulary::Logits(const at::Tensor& hidden) const {
  at::Tensor logits = hidden.matmul(weight_.t().to(hidden.dtype()));
  if (own_ids_.empty()) return logits;
  return logits.index_copy(-1, kernels::Upload<int64_t>(own_ids_, hidden.device()),
                           hidden.matmul(own_rows_.t()));
}

at::Tensor Vocabulary::NextTokenLoss(const at::Tensor& hidden, const at::Tensor& targets) {
  const at::Tensor rows = hidden.flatten(0, -2);
  const at::Tensor on_host = OnHost(targets);
  TORCH_CHECK(on_host.numel() == rows.size(0), on_host.numel(), " targets for ", rows.size(0),
              " positions");
  for (const int64_t target : Numbers(on_host)) {
    TORCH_CHECK(target < weight_.size(0), "target ", target, " is not one of the ", weight_.size(0),
                " classes");
  }
  const Chunking chunks = chunking.value_or(rows.is_cpu() ? kOnCpu : kOnGpu);
  OwnRows own;
  if (!own_ids_.empty()) own = {kernels::Upload<int64_t>(own_ids_, rows.device()), own_rows_};
  if (at::GradMode::is_enabled() && (rows.requires_grad() || weight_.requires_grad())) {
    const auto if_any = [](const at::Tensor& tensor) {
      return tensor.defined() ? std::optional(tensor) : std::nullopt;
    };
    return LateLoss::apply(rows, weight_, on_host, chunks, if_any(own.ids), if_any(own.rows));
  }
  return ForEachChunk(rows, weight_, own, Numbers(on_host), chunks, {}, [](const auto&...) {})
      .to(at::kFloat);
}

TokenEnds::TokenEnds(torch::nn::Module& model, torch::nn::Module& body, const ModelSpec& spec,
                     const std::set<std::string>& token_rows) {
  const auto own_rows = [&](size_t table) {
    return token_rows.contains(TokenTables(spec)[table]) ? spec.trained_tokens
                                                         : std::set<int32_t>();
  };
  if (spec.tied_head) {
    tied_ = body.register_module(
        spec.family->embedding,
        std::make_shared<Vocabulary>(spec.vocab, spec.hidden, spec.padding_row, own_rows(0)));
  } else {
    embedding_ = body.register_module(
        spec.family->embedding,
        MakeUnit<Vocabulary>(spec.vocab, spec.hidden, spec.padding_row, own_rows(0)));
    head_ = model.register_module(
        HeadName(spec), MakeUnit<Vocabulary>(spec.vocab, spec.hidden, std::nullopt, own_rows(1)));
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
