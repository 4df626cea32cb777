#include "models/lm/block.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/nn/fused.h"
#include "engine/nn/recomputed_input.h"
#include "zerod/fp8.h"
#include "zerod/recompute.h"

namespace zerod {

Block::Block(const ModelSpec& spec, const ModelOptions& options, int64_t index)
    : spec_(spec), recompute_(options.recompute), window_(spec.windows[index]) {
  if (spec.scale_attention) attention_scale_ /= std::sqrt(spec.head_dim);
  if (spec.scale_attention_by_layer) attention_scale_ /= static_cast<double>(index + 1);

  const WeightLayout layout = spec.family->transposed ? WeightLayout::kInOut : WeightLayout::kOutIn;
  for (const BlockLayer& layer : ListBlockLayers(spec)) {
    if (layer.is_norm()) {
      norms_[layer.role] = Register(*this, layer.name, std::make_shared<Norm>(spec, layer.out));
      continue;
    }
    const auto shape = torch::nn::LinearOptions(layer.in, layer.out).bias(layer.bias);
    linears_[layer.role] = Register<LinearImpl>(
        *this, layer.name,
        options.fp8 ? std::make_shared<Fp8LinearImpl>(shape, *options.fp8, layout)
                    : std::make_shared<LinearImpl>(shape, layout));
  }
}

at::Tensor Block::forward(const at::Tensor& x, const Examples& examples,
                          const at::Tensor& cos_sin) {
  if (!recompute_) return Compute(x, examples, cos_sin);
  return Recompute([this, examples,
                    cos_sin](const at::Tensor& input) { return Compute(input, examples, cos_sin); },
                   x);
}

at::Tensor Block::Compute(at::Tensor x, const Examples& examples, const at::Tensor& cos_sin) {
  x = x + at::dropout(Attend(x, examples, cos_sin), spec_.residual_dropout, is_training());
  return x + at::dropout(FeedForward(x), spec_.residual_dropout, is_training());
}

at::Tensor Block::Attend(const at::Tensor& x, const Examples& examples, const at::Tensor& cos_sin) {
  using enum LayerRole;
  std::vector<at::Tensor> qkv = Project(kAttentionNorm, x, {kQkv, kQuery, kKey, kValue});
  if (qkv.size() == 1) {
    const int64_t kv_width = spec_.kv_heads * spec_.head_dim;
    qkv = qkv[0].split_with_sizes({spec_.heads * spec_.head_dim, kv_width, kv_width}, -1);
  }
  at::Tensor queries = SplitHeads(qkv[0], spec_.heads);
  at::Tensor keys = SplitHeads(qkv[1], spec_.kv_heads);
  const at::Tensor values = SplitHeads(qkv[2], spec_.kv_heads);
  if (spec_.qk_norm) {
    queries = norms_.at(kQueryNorm)->forward(queries);
    keys = norms_.at(kKeyNorm)->forward(keys);
  }
  if (cos_sin.defined()) {
    queries = fused::Rotate(queries, cos_sin);
    keys = fused::Rotate(keys, cos_sin);
  }
  const AttentionOptions options{attention_scale_, is_training() ? spec_.attention_dropout : 0,
                                 window_};
  return linears_.at(kAttentionOut)
      ->forward(CausalAttention(queries, keys, values, examples, options));
}

at::Tensor Block::FeedForward(const at::Tensor& x) {
  using enum LayerRole;
  std::vector<at::Tensor> wide = Project(kMlpNorm, x, {kGate, kUp});
  wide.resize(2);  // With no gate, the second is undefined.
  return ApplyToRecomputed([this, wide] { return Activate(spec_.activation, wide[0], wide[1]); },
                           {linears_.at(kDown).get()})[0];
}

std::vector<at::Tensor> Block::Project(LayerRole norm, const at::Tensor& x,
                                       std::initializer_list<LayerRole> roles) {
  std::vector<LinearImpl*> layers;
  for (const LayerRole role : roles) {
    if (linears_.contains(role)) layers.push_back(linears_.at(role).get());
  }
  return ApplyToRecomputed([this, norm, x] { return norms_.at(norm)->forward(x); }, layers);
}

}  // namespace zerod
