// AdamW, Adam and SGD, on the fused kernel.

#include <ATen/ATen.h>

#include <cmath>
#include <unordered_map>
#include <utility>

#include "worker/comm/check.h"
#include "worker/engine/optimizer.h"
#include "worker/kernels/kernels.h"

namespace zerod {
namespace {

using kernels::UpdateRule;

UpdateRule::Kind KindOf(const OptimizerConfig& config) {
  if (config.kind != OptimizerConfig::Kind::kSgd) return UpdateRule::Kind::kAdam;
  return config.momentum != 0 ? UpdateRule::Kind::kMomentum : UpdateRule::Kind::kPlainSgd;
}

// `count` is the number of this update of the parameter, from 1.
UpdateRule MakeRule(const OptimizerConfig& config, const ParameterGroup& group,
                    const StepDecision& decision, int64_t count) {
  const double lr = decision.lr * group.lr_scale;
  const double decay = group.weight_decay.value_or(config.weight_decay);
  UpdateRule rule{.kind = KindOf(config)};
  rule.gradient_factor = static_cast<float>(decision.gradient_factor);
  if (config.kind == OptimizerConfig::Kind::kAdamW) {
    rule.weight_keep = static_cast<float>(1 - lr * decay);
  } else {
    rule.coupled_decay = static_cast<float>(decay);
  }

  if (rule.kind == UpdateRule::Kind::kAdam) {
    const auto correction = [&](double beta) {
      return config.bias_correction ? 1 - std::pow(beta, count) : 1.0;
    };
    rule.step_size = static_cast<float>(lr / correction(config.beta1));
    rule.first_keep = static_cast<float>(config.beta1);
    rule.first_take = static_cast<float>(1 - config.beta1);
    rule.second_keep = static_cast<float>(config.beta2);
    rule.second_take = static_cast<float>(1 - config.beta2);
    rule.inverse_root_correction = static_cast<float>(1 / std::sqrt(correction(config.beta2)));
    rule.eps = static_cast<float>(config.eps);
  } else {
    rule.step_size = static_cast<float>(lr);
    rule.first_keep = static_cast<float>(config.momentum);
    rule.first_take = static_cast<float>(count == 1 ? 1 : 1 - config.dampening);
    rule.nesterov_momentum = static_cast<float>(config.nesterov ? config.momentum : 0);
  }
  return rule;
}

class FusedOptimizer : public Optimizer {
 public:
  FusedOptimizer(Resources& resources, std::vector<Bucket*> buckets,
                 std::vector<ParameterGroup> groups, const OptimizerConfig& config)
      : buckets_(std::move(buckets)), groups_(std::move(groups)), config_(config) {
    for (const Bucket* bucket : buckets_) {
      const auto zeros = [&] {
        return resources.optimizer_pool().Allocate(bucket->owned().size(), at::kFloat);
      };
      Moments& moments = moments_[bucket];
      if (KindOf(config) != UpdateRule::Kind::kPlainSgd) moments.first = zeros();
      if (KindOf(config) == UpdateRule::Kind::kAdam) moments.second = zeros();
    }
  }

  double Step(const StepDecision& decision, const GradientReducer& gradients) override {
    for (Bucket* bucket : buckets_) {
      const Moments& moments = moments_.at(bucket);
      for (const Parameter* parameter : bucket->parameters()) {
        if (!parameter->used) continue;
        const UpdateRule rule =
            MakeRule(config_, groups_[parameter->group], decision, ++updates_[parameter]);
        const Range part = parameter->range.Padded().Within(bucket->owned());
        const auto slice = [&](const at::Tensor& owned) {
          return owned.defined() ? Slice(owned, bucket->owned(), part) : owned;
        };
        bucket->Write(part, [&](const at::Tensor& weights) {
          kernels::Update(rule, {slice(gradients.sum(*bucket)), slice(bucket->values()),
                                 slice(moments.first), slice(moments.second), weights});
        });
      }
      bucket->Publish();
    }
    return decision.lr;
  }

  at::Tensor GetState(const Parameter& parameter, std::string_view key) override {
    const Moments& moments = moments_.at(parameter.bucket);
    const bool adam = KindOf(config_) == UpdateRule::Kind::kAdam;
    at::Tensor state;
    if (key == (adam ? "exp_avg" : "momentum_buffer")) state = moments.first;
    if (key == "exp_avg_sq") state = moments.second;
    ZEROD_REQUIRE(state.defined(), "the optimizer has no state '", key, "'. It has ",
                  adam                      ? "exp_avg and exp_avg_sq"
                  : moments.first.defined() ? "momentum_buffer"
                                            : "none");
    return Piece(parameter, state);
  }

  void SetState(const Parameter& parameter, std::string_view key,
                const at::Tensor& value) override {
    GetState(parameter, key).copy_(value);
  }

 private:
  struct Moments {
    at::Tensor first;
    at::Tensor second;
  };

  std::vector<Bucket*> buckets_;
  std::vector<ParameterGroup> groups_;
  OptimizerConfig config_;
  std::unordered_map<const Bucket*, Moments> moments_;
  std::unordered_map<const Parameter*, int64_t> updates_;
};

}  // namespace

std::unique_ptr<Optimizer> MakeFusedOptimizer(Resources& resources, std::vector<Bucket*> buckets,
                                              std::vector<ParameterGroup> groups,
                                              const OptimizerConfig& config) {
  return std::make_unique<FusedOptimizer>(resources, std::move(buckets), std::move(groups), config);
}

}  // namespace zerod
