// The optimizers that a config can name, on the fused kernel.

#include <ATen/ATen.h>

#include <cmath>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/seed.h"
#include "engine/check.h"
#include "engine/kernels/kernels.h"
#include "engine/zero/moments.h"
#include "engine/zero/optimizer.h"

namespace zerod {
namespace {

using kernels::UpdateRule;

// `count` is the number of this update of the parameter, from 1.
UpdateRule MakeRule(const OptimizerConfig& config, const StepDecision& decision, int64_t count) {
  const double lr = config.lr;
  const double decay = config.weight_decay;
  UpdateRule rule{.kind = KernelOf(config)};
  rule.gradient_factor = static_cast<float>(decision.gradient_factor);
  using enum OptimizerConfig::Kind;
  if (config.kind == kAdam || config.kind == kSgd || config.kind == kAdagrad) {
    rule.coupled_decay = static_cast<float>(decay);
  } else {
    rule.weight_keep = static_cast<float>(1 - lr * decay);
  }
  if (config.kind == kAdamW8bit)
    rule.salt = static_cast<uint32_t>(DeriveSeed(0, "rounding", {count}));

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
  FusedOptimizer(Resources& resources, std::vector<Bucket*> buckets, ParameterSettings settings)
      : resources_(resources), buckets_(std::move(buckets)), settings_(std::move(settings)) {
    for (const Bucket* bucket : buckets_) {
      std::vector<OptimizerConfig> configs;
      for (const Parameter* parameter : bucket->parameters()) {
        configs.push_back(settings_(*parameter, {.next = {.applied = 1}}));
        ZEROD_REQUIRE(
            configs.back().kind != OptimizerConfig::Kind::kMuon || parameter->shape.size() > 1,
            "Muon updates matrices, and ", parameter->name, " is none");
      }
      moments_.try_emplace(bucket, resources, *bucket, configs);
    }
  }

  double Step(const StepDecision& decision, const GradientReducer& gradients) override {
    std::vector<ParameterUpdate> updates = PlanUpdates(decision);
    const auto of_kind = [&](OptimizerConfig::Kind kind) {
      std::vector<ParameterUpdate*> found;
      for (ParameterUpdate& update : updates) {
        if (update.config.kind == kind) found.push_back(&update);
      }
      return found;
    };
    OrthogonalizeForMuon(resources_, gradients, of_kind(OptimizerConfig::Kind::kMuon));
    ScaleForLamb(resources_, gradients, of_kind(OptimizerConfig::Kind::kLamb));

    Sweep sweep;
    auto next = updates.begin();
    for (Bucket* bucket : buckets_) {
      while (next != updates.end() && next->parameter->bucket == bucket) {
        // Neighbours that have the same rule are one update.
        const UpdateRule rule = next->rule;
        Range run{next->parameter->range.begin, next->parameter->range.begin};
        for (; next != updates.end() && next->parameter->bucket == bucket && next->rule == rule &&
               next->parameter->range.begin == run.end;
             ++next) {
          run.end = next->parameter->range.Padded().end;
        }
        moments_.at(bucket).AddPass(sweep, run.Within(bucket->owned()), rule.kind,
                                    gradients.SumInAnyType(*bucket), Intent::kRead, Intent::kUpdate,
                                    [bucket, rule](Range part, kernels::UpdateTensors tensors) {
                                      bucket->Write(part, [&](const at::Tensor& weights) {
                                        tensors.weights = weights;
                                        kernels::Update(rule, tensors);
                                      });
                                    });
      }
      sweep.Then([bucket] { bucket->Publish(); });
    }
    sweep.Run();
    return decision.lr;
  }

  Saved Save(const Parameter& parameter) override {
    return {moments_.at(parameter.bucket).Slots(parameter), {{"step", counts_[&parameter]}}};
  }

  void RequireLoadable(const Parameter& parameter, const CheckpointTensor& entry) override {
    std::set<std::string> names;
    for (const auto& [name, piece] : Save(parameter).slots) names.insert(name);
    RequireSlots(entry, names);
  }

  void Load(const Parameter& parameter, const CheckpointTensor& entry,
            const SlotReader& read) override {
    const bool has_state = entry.slots.size() > 1;
    if (has_state) {
      for (const auto& [slot, piece] : Save(parameter).slots) read(slot, piece);
    } else {
      moments_.at(parameter.bucket).Reset(parameter);
    }
    // LibTorch's SGD keeps no count, and needs only to know that the first update is past.
    const auto step = entry.scalars.find("step");
    const int64_t* count =
        step == entry.scalars.end() ? nullptr : std::get_if<int64_t>(&step->second);
    counts_[&parameter] = !has_state ? 0 : count != nullptr ? *count : 1;
  }

 private:
  // In the order of the buckets. It counts the updates.
  std::vector<ParameterUpdate> PlanUpdates(const StepDecision& decision) {
    std::vector<ParameterUpdate> updates;
    for (const Bucket* bucket : buckets_) {
      const Moments& moments = moments_.at(bucket);
      for (const Parameter* parameter : bucket->parameters()) {
        if (!parameter->used) continue;
        const OptimizerConfig config = settings_(*parameter, decision);
        ZEROD_REQUIRE(moments.Serve(*parameter, config), "the optimizer of ", parameter->name,
                      " has come to need other state than it began with");
        updates.push_back(
            {parameter, config, MakeRule(config, decision, ++counts_[parameter]), &moments});
      }
    }
    return updates;
  }

  Resources& resources_;
  std::vector<Bucket*> buckets_;
  ParameterSettings settings_;
  std::unordered_map<const Bucket*, Moments> moments_;
  std::unordered_map<const Parameter*, int64_t> counts_;
};

}  // namespace

ParameterSettings ScheduledSettings(std::vector<ParameterGroup> groups,
                                    const OptimizerConfig& config, const ScheduleConfig& schedule) {
  return [groups = std::move(groups), config, schedule](const Parameter& parameter,
                                                        const StepDecision& decision) {
    const ParameterGroup& group = groups[parameter.group];
    OptimizerConfig settings = config;
    settings.lr = decision.lr * group.lr_scale;
    settings.weight_decay = group.weight_decay.value_or(config.weight_decay);
    if (const std::optional<Betas> betas = ScheduledBetas(schedule, decision.next.applied - 1)) {
      settings.beta1 = betas->beta1;
      settings.beta2 = betas->beta2;
    }
    return ForParameter(settings, parameter.name, parameter.shape.size());
  };
}

std::unique_ptr<Optimizer> MakeFusedOptimizer(Resources& resources, std::vector<Bucket*> buckets,
                                              ParameterSettings settings) {
  return std::make_unique<FusedOptimizer>(resources, std::move(buckets), std::move(settings));
}

}  // namespace zerod
