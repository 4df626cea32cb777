#include "models/lm/causal_lm.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/kernels/upload.h"
#include "models/lm/block.h"
#include "models/lm/layers.h"

namespace zerod {
namespace {

// Rotary position embedding: each token's cosines and sines, for fused::Rotate().
at::Tensor RopeCosSin(double theta, const std::vector<double>& scales,
                      const at::Tensor& positions) {
  const int64_t width = 2 * std::ssize(scales);
  const at::TensorOptions fp32 = at::kFloat;
  const at::Tensor frequencies =
      1 / at::pow(theta, at::arange(0, width, 2, fp32) / width) * at::tensor(scales).to(fp32);
  const at::Tensor angles = at::outer(
      positions.to(at::kFloat), kernels::Upload<float>({frequencies.const_data_ptr<float>(),
                                                        static_cast<size_t>(frequencies.numel())},
                                                       positions.device()));
  return at::cat({angles.cos(), angles.sin()}, 1);
}

}  // namespace

CausalLm::~CausalLm() = default;

CausalLm::CausalLm(const ModelSpec& spec, const ModelOptions& options) : spec_(spec) {
  const Family& family = *spec.family;
  Module& body = Scope(*this, family.body);
  ends_ = TokenEnds(*this, body, spec, options.token_rows);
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
  if (spec_.family->scaled_embedding) {
    // transformers rounds the factor to the precision first.
    x = x * at::scalar_tensor(std::sqrt(spec_.hidden), x.scalar_type()).item();
  }
  at::Tensor cos_sin;
  at::Tensor window_cos_sin;
  if (positions_) {
    x = x + positions_->forward(examples.Positions(at::kCPU));
  } else {
    const at::Tensor positions = examples.Positions(x.device());
    cos_sin = RopeCosSin(spec_.rope_theta, spec_.rope_scales, positions) * spec_.rope_gain;
    window_cos_sin = spec_.window_rope_theta
                         ? RopeCosSin(*spec_.window_rope_theta,
                                      std::vector<double>(spec_.rope_scales.size(), 1), positions)
                         : cos_sin;
  }
  ResidualStream stream{at::dropout(x, spec_.embedding_dropout, is_training())};
  for (size_t i = 0; i < blocks_.size(); ++i) {
    stream = blocks_[i]->forward(stream, examples, spec_.windows[i] > 0 ? window_cos_sin : cos_sin);
  }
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
