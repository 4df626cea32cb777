#ifndef ZEROD_WORKER_ENGINE_OPTIMIZER_H_
#define ZEROD_WORKER_ENGINE_OPTIMIZER_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "core/config.h"
#include "core/step_rule.h"
#include "worker/engine/bucket.h"
#include "worker/engine/gradient_reducer.h"
#include "zerod/engine.h"

namespace zerod {

// Updates the owned range of each trained bucket. As in PyTorch, a parameter that got no gradient
// on any rank is left alone.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Updates and publishes the buckets, and returns the learning rate. The caller awaits the
  // weights.
  virtual double Step(const StepDecision& decision, const GradientReducer& gradients) = 0;

  // The state for a parameter's owned elements, flat and in fp32. An unknown key is a UsageError.
  virtual at::Tensor GetState(const Parameter& parameter, std::string_view key) = 0;
  virtual void SetState(const Parameter& parameter, std::string_view key,
                        const at::Tensor& value) = 0;
};

// `groups` is indexed by Parameter::group.
std::unique_ptr<Optimizer> MakeFusedOptimizer(Resources& resources, std::vector<Bucket*> buckets,
                                              std::vector<ParameterGroup> groups,
                                              const OptimizerConfig& config);

std::unique_ptr<Optimizer> MakeUserOptimizer(std::vector<Bucket*> buckets,
                                             const std::vector<ParameterGroup>& groups,
                                             const OptimizerFactory& factory,
                                             const ScheduleConfig& schedule);

}  // namespace zerod

#endif  // ZEROD_WORKER_ENGINE_OPTIMIZER_H_
