#include "models/lm/block.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/nn/fused.h"
#include "engine/nn/linear_function.h"
#include "engine/nn/recomputed_input.h"
#include "zerod/fp8.h"
#include "zerod/recompute.h"

namespace zerod {

Block::Block(const ModelSpec& spec, const ModelOptions& options, int64_t index)
    : spec_(spec), recompute_(options.recompute), window_(spec.windows[index]) {
  if (spec.scale_attention) {
    attention_scale_ /=
        spec.attention_width > 0 ? std::sqrt(spec.attention_width) : std::sqrt(spec.head_dim);
  }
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

ResidualStream Block::forward(const ResidualStream& x, const Examples& examples,
                              const at::Tensor& cos_sin) {
  if (!recompute_) return Compute(x, examples, cos_sin);
  // Each block then keeps its input, which is better one tensor than two.
  const auto compute = [this, examples, cos_sin](const at::Tensor& input) {
    const ResidualStream output = Compute({input}, examples, cos_sin);
    return output.sum + output.addend;
  };
  return {Recompute(compute, x.sum)};
}

ResidualStream Block::Compute(ResidualStream x, const Examples& examples,
                              const at::Tensor& cos_sin) {
  using enum LayerRole;
  x = AddBranch(kAttentionNorm, kAttentionOutNorm, x, [&](const at::Tensor& normalized) {
    const auto [queries, keys, values] = MakeHeads(normalized, cos_sin);
    const AttentionOptions options{attention_scale_, is_training() ? spec_.attention_dropout : 0,
                                   window_};
    return Project(CausalAttention(queries, keys, values, examples, options), {kAttentionOut});
  });
  return AddBranch(kMlpNorm, kMlpOutNorm, x, [&](const at::Tensor& normalized) {
    return ActivateAndApply(spec_.activation, linears_.contains(kGate),
                            Project(normalized, {kGate, kUp}), *linears_.at(kDown));
  });
}

ResidualStream Block::AddBranch(LayerRole norm, LayerRole out_norm, const ResidualStream& x,
                                const std::function<at::Tensor(const at::Tensor&)>& branch) {
  Norm& layer = *norms_.at(norm);
  const fused::Normalized normalized = layer.forward(x.sum, x.addend);
  at::Tensor output = branch(normalized.output);
  if (norms_.contains(out_norm)) output = norms_.at(out_norm)->forward(output).output;
  // Beside a CPU's products, a second pass of the norm costs next to nothing.
  if (output.is_cpu()) {
    Forget(normalized.output, [&layer, sum = normalized.sum] { return layer.forward(sum).output; });
  }
  return {normalized.sum, at::dropout(output, spec_.residual_dropout, is_training())};
}

kernels::AttentionInputs Block::MakeHeads(const at::Tensor& normalized, const at::Tensor& cos_sin) {
  using enum LayerRole;
  const auto heads = [&](std::initializer_list<LayerRole> roles) {
    return Project(normalized, roles).unflatten(-1, {-1, spec_.head_dim});
  };
  if (spec_.qk_norm) {
    // A norm needs its input in one piece, so one product would cost copies.
    const auto rotated = [&](LayerRole role, LayerRole norm) {
      return fused::Rotate(norms_.at(norm)->forward(heads({role})).output, cos_sin);
    };
    return {rotated(kQuery, kQueryNorm), rotated(kKey, kKeyNorm), heads({kValue})};
  }
  const at::Tensor all = heads({kQkv, kQuery, kKey, kValue});
  if (cos_sin.defined()) return fused::SplitAndRotate(all, spec_.kv_heads, cos_sin);
  const std::vector<at::Tensor> parts =
      all.split_with_sizes({spec_.heads, spec_.kv_heads, spec_.kv_heads}, 1);
  return {parts[0], parts[1], parts[2]};
}

at::Tensor Block::Project(const at::Tensor& rows, std::initializer_list<LayerRole> roles) {
  std::vector<LinearImpl*> layers;
  for (const LayerRole role : roles) {
    if (linears_.contains(role)) layers.push_back(linears_.at(role).get());
  }
  return ApplyTogether(layers, rows);
}

}  // namespace zerod
