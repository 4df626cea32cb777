// The fused optimizer's state for one bucket, and its passes over that.

#ifndef ZEROD_ENGINE_ZERO_MOMENTS_H_
#define ZEROD_ENGINE_ZERO_MOMENTS_H_

#include <map>
#include <string>
#include <vector>

#include "core/config/config.h"
#include "engine/kernels/kernels.h"
#include "engine/zero/bucket.h"

namespace zerod {

kernels::UpdateRule::Kind KernelOf(const OptimizerConfig& config);

// Each moment covers only the parameters that have it.
class Moments {
 public:
  // `configs` is by the bucket's parameters.
  Moments(Resources& resources, const Bucket& bucket, const std::vector<OptimizerConfig>& configs);

  // Whether a parameter has the state that `config` needs.
  bool Serve(const Parameter& parameter, const OptimizerConfig& config) const;
  // Its owned elements, with PyTorch's names.
  std::map<std::string, FlatArray> Slots(const Parameter& parameter) const;
  void Reset(const Parameter& parameter) const;

  // Adds a pass over `part` of the bucket, with the moments that a rule of `kind` has. The tensors
  // have no `weights`. `sum` holds the owned range, and the two intents are to it and to the
  // master.
  using Visitor = std::function<void(Range part, kernels::UpdateTensors tensors)>;
  void AddPass(Sweep& sweep, Range part, kernels::UpdateRule::Kind kind, const FlatArray& sum,
               Intent to_sum, Intent to_master, Visitor visit) const;

 private:
  struct Moment {
    FlatArray Of(Range part) const { return Slice(array, held, part); }

    Range held;
    FlatArray array;
  };

  const Bucket& bucket_;
  std::map<const Parameter*, OptimizerConfig> configs_;
  Moment first_;
  Moment second_;
  // Of AdamW8bit, whose moments are views of these.
  FlatArray codes_;
  at::Tensor tops_;
};

// One parameter's part in a step.
struct ParameterUpdate {
  const Parameter* parameter;
  OptimizerConfig config;
  kernels::UpdateRule rule;
  const Moments* moments;
};

// Collective. Muon and LAMB are not elementwise. These two update their moments and write the
// step's direction over the gradient, and leave in each `rule` the plain step that remains.
class GradientReducer;
void OrthogonalizeForMuon(Resources& resources, const GradientReducer& gradients,
                          const std::vector<ParameterUpdate*>& updates);
void ScaleForLamb(Resources& resources, const GradientReducer& gradients,
                  const std::vector<ParameterUpdate*>& updates);

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_MOMENTS_H_
