// AdamW, Adam, SGD, Lion and Adagrad, on the fused kernel.

#include <ATen/ATen.h>

#include <cmath>
#include <optional>
#include <unordered_map>
#include <utility>

#include "engine/check.h"
#include "engine/kernels/kernels.h"
#include "engine/zero/optimizer.h"

namespace zerod {
namespace {

using kernels::UpdateRule;

UpdateRule::Kind KindOf(const OptimizerConfig& config) {
  if (config.kind == OptimizerConfig::Kind::kLion) return UpdateRule::Kind::kLion;
  if (config.kind == OptimizerConfig::Kind::kAdagrad) return UpdateRule::Kind::kAdagrad;
  if (config.kind != OptimizerConfig::Kind::kSgd) return UpdateRule::Kind::kAdam;
  return config.momentum != 0 ? UpdateRule::Kind::kMomentum : UpdateRule::Kind::kPlainSgd;
}

// `count` is the number of this update of the parameter, from 1.
UpdateRule MakeRule(const OptimizerConfig& config, const StepDecision& decision, int64_t count) {
  const double lr = config.lr;
  const double decay = config.weight_decay;
  UpdateRule rule{.kind = KindOf(config)};
  rule.gradient_factor = static_cast<float>(decision.gradient_factor);
  if (config.kind == OptimizerConfig::Kind::kAdamW || config.kind == OptimizerConfig::Kind::kLion) {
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
  } else if (rule.kind == UpdateRule::Kind::kLion) {
    rule.step_size = static_cast<float>(lr);
    rule.blend_keep = static_cast<float>(config.beta1);
    rule.blend_take = static_cast<float>(1 - config.beta1);
    rule.first_keep = static_cast<float>(config.beta2);
    rule.first_take = static_cast<float>(1 - config.beta2);
  } else if (rule.kind == UpdateRule::Kind::kAdagrad) {
    rule.step_size =
        static_cast<float>(lr / (1 + static_cast<double>(count - 1) * config.lr_decay));
    rule.second_keep = 1;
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
  FusedOptimizer(Resources& resources, std::vector<Bucket*> buckets, const OptimizerConfig& config,
                 GroupSettings settings)
      : buckets_(std::move(buckets)), config_(config), settings_(std::move(settings)) {
    for (const Bucket* bucket : buckets_) {
      const auto zeros = [&] {
        return resources.optimizer_pool().Allocate(bucket->owned().size(), at::kFloat);
      };
      Moments& moments = moments_[bucket];
      if (UpdateRule::HasFirst(KindOf(config))) moments.first = zeros();
      if (UpdateRule::HasSecond(KindOf(config))) moments.second = zeros();
      if (config.initial_accumulator != 0) moments.second.fill_(config.initial_accumulator);
    }
  }

  double Step(const StepDecision& decision, const GradientReducer& gradients) override {
    for (Bucket* bucket : buckets_) {
      const Moments& moments = moments_.at(bucket);
      const at::Tensor& sum = gradients.SumInAnyType(*bucket);
      for (const auto& [range, rule] : PlanUpdates(*bucket, decision)) {
        const Range part = range.Within(bucket->owned());
        const auto slice = [&](const at::Tensor& owned) {
          return owned.defined() ? Slice(owned, bucket->owned(), part) : owned;
        };
        bucket->Write(part, [&](const at::Tensor& weights) {
          kernels::Update(rule, {slice(sum), slice(bucket->values()), slice(moments.first),
                                 slice(moments.second), weights});
        });
      }
      bucket->Publish();
    }
    return decision.lr;
  }

  Saved Save(const Parameter& parameter) override {
    const Moments& moments = moments_.at(parameter.bucket);
    const std::vector<std::string> names = SlotNames();
    Saved state{.scalars = {{"step", updates_[&parameter]}}};
    if (moments.first.defined()) state.slots[names.front()] = Piece(parameter, moments.first);
    if (moments.second.defined()) state.slots[names.back()] = Piece(parameter, moments.second);
    return state;
  }

  void RequireLoadable(const Parameter&, const CheckpointTensor& entry) override {
    const std::vector<std::string> names = SlotNames();
    RequireSlots(entry, {names.begin(), names.end()});
  }

  void Load(const Parameter& parameter, const CheckpointTensor& entry,
            const SlotReader& read) override {
    const bool has_state = entry.slots.size() > 1;
    for (const auto& [slot, piece] : Save(parameter).slots) {
      if (has_state) {
        read(slot, piece);
      } else {
        piece.fill_(config_.initial_accumulator);
      }
    }
    // LibTorch's SGD keeps no count, and needs only to know that the first update is past.
    const auto step = entry.scalars.find("step");
    const int64_t* count =
        step == entry.scalars.end() ? nullptr : std::get_if<int64_t>(&step->second);
    updates_[&parameter] = !has_state ? 0 : count != nullptr ? *count : 1;
  }

 private:
  // Neighbours that have the same rule are one update. It counts the updates.
  std::vector<std::pair<Range, UpdateRule>> PlanUpdates(const Bucket& bucket,
                                                        const StepDecision& decision) {
    std::vector<std::pair<Range, UpdateRule>> runs;
    for (const Parameter* parameter : bucket.parameters()) {
      if (!parameter->used) continue;
      const UpdateRule rule =
          MakeRule(settings_(parameter->group, decision), decision, ++updates_[parameter]);
      ZEROD_REQUIRE(rule.kind == KindOf(config_), "the optimizer of ", parameter->name,
                    " has come to need other state than it began with");
      const Range range = parameter->range.Padded();
      if (!runs.empty() && runs.back().first.end == range.begin && runs.back().second == rule) {
        runs.back().first.end = range.end;
      } else {
        runs.emplace_back(range, rule);
      }
    }
    return runs;
  }

  std::vector<std::string> SlotNames() const {
    if (KindOf(config_) == UpdateRule::Kind::kAdam) return {"exp_avg", "exp_avg_sq"};
    if (KindOf(config_) == UpdateRule::Kind::kMomentum) return {"momentum_buffer"};
    if (KindOf(config_) == UpdateRule::Kind::kLion) return {"exp_avg"};
    if (KindOf(config_) == UpdateRule::Kind::kAdagrad) return {"sum"};
    return {};
  }

  struct Moments {
    at::Tensor first;
    at::Tensor second;
  };

  std::vector<Bucket*> buckets_;
  OptimizerConfig config_;
  GroupSettings settings_;
  std::unordered_map<const Bucket*, Moments> moments_;
  std::unordered_map<const Parameter*, int64_t> updates_;
};

}  // namespace

GroupSettings ScheduledSettings(std::vector<ParameterGroup> groups, const OptimizerConfig& config,
                                const ScheduleConfig& schedule) {
  return [groups = std::move(groups), config, schedule](size_t group,
                                                        const StepDecision& decision) {
    OptimizerConfig settings = config;
    settings.lr = decision.lr * groups[group].lr_scale;
    settings.weight_decay = groups[group].weight_decay.value_or(config.weight_decay);
    if (const std::optional<Betas> betas = ScheduledBetas(schedule, decision.next.applied - 1)) {
      settings.beta1 = betas->beta1;
      settings.beta2 = betas->beta2;
    }
    return settings;
  };
}

std::unique_ptr<Optimizer> MakeFusedOptimizer(Resources& resources, std::vector<Bucket*> buckets,
                                              const OptimizerConfig& config,
                                              GroupSettings settings) {
  return std::make_unique<FusedOptimizer>(resources, std::move(buckets), config,
                                          std::move(settings));
}

}  // namespace zerod
