#include "models/lm/causal_lm.h"

#include <ATen/ATen.h>

#include "engine/kernels/upload.h"
#include "models/lm/block.h"
#include "models/lm/layers.h"

namespace zerod {
namespace {

// Rotary position embedding: each token's cosines and sines, for fused::Rotate().
at::Tensor RopeCosSin(const ModelSpec& spec, const at::Tensor& positions) {
  const at::TensorOptions fp32 = at::kFloat;
  const at::Tensor frequencies =
      1 / at::pow(spec.rope_theta, at::arange(0, spec.head_dim, 2, fp32) / spec.head_dim) *
      at::tensor(spec.rope_scales).to(fp32);
  const at::Tensor angles = at::outer(
      positions.to(at::kFloat), kernels::Upload<float>({frequencies.const_data_ptr<float>(),
                                                        static_cast<size_t>(frequencies.numel())},
                                                       positions.device()));
  return at::cat({angles.cos(), angles.sin()}, 1) * spec.rope_gain;
}

}  // namespace

CausalLm::~CausalLm() = default;

CausalLm::CausalLm(const ModelSpec& spec, const ModelOptions& options) : spec_(spec) {
  const Family& family = *spec.family;
  Module& body = Scope(*this, family.body);
  ends_ = TokenEnds(*this, body, spec);
  if (!family.positions.empty()) {
    positions_ = Register(body, family.positions,
                          std::make_shared<Vocabulary>(spec.max_positions, spec.hidden));
  }
  for (int64_t block = 0; block < spec.layers; ++block) {
    blocks_.push_back(
        Register(*this, BlockName(spec, block), MakeUnit<Block>(spec, options, block)));
  }
  norm_ = Register(body, family.final_norm, std::make_shared<Norm>(spec, spec.hidden));
}

at::Tensor CausalLm::Hidden(const at::Tensor& ids, const Examples& examples) {
  at::Tensor x = ends_.Embed(ids).to(norm_->dtype());  // A frozen table may be narrower.
  at::Tensor cos_sin;
  if (positions_) {
    x = x + positions_->forward(examples.Positions(at::kCPU));
  } else {
    cos_sin = RopeCosSin(spec_, examples.Positions(x.device()));
  }
  ResidualStream stream{at::dropout(x, spec_.embedding_dropout, is_training())};
  for (const auto& block : blocks_) stream = block->forward(stream, examples, cos_sin);
  return norm_->forward(stream.sum, stream.addend).output;
}

ParameterGroup ParametersWithoutDecay(const CausalLm& model) {
  ParameterGroup group{.weight_decay = 0};
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.dim() == 1) group.parameters.push_back(parameter);
  }
  return group;
}

}  // namespace zerod
