// What the author of a layer can ask of the engine.

#ifndef ZEROD_LAYER_HOOKS_H_
#define ZEROD_LAYER_HOOKS_H_

#include <ATen/core/Tensor.h>

#include <optional>

namespace zerod {

struct GradientBuffer {
  at::Tensor tensor;  // Contiguous, of the parameter's shape and type.
  bool is_empty;      // It holds garbage, and must be overwritten. Otherwise add to it.
};

// For a backward function: the place where the engine collects `parameter`'s gradient. A caller
// that gets one writes there, and returns an undefined gradient to autograd. There is none outside
// Engine::Backward, or for a tensor that is no engine's parameter or that has hooks.
std::optional<GradientBuffer> ClaimGradientBuffer(const at::Tensor& parameter);

// A base class for a module whose state changes once a step, from maxima over all the step's
// micro-batches on all ranks. The engine leaves the types of its buffers alone.
class MaximaTracker {
 public:
  virtual ~MaximaTracker() = default;

  // The maxima since the last call: an fp32 vector of a fixed length, none of it negative.
  virtual at::Tensor TakeMaxima() = 0;
  // `maxima` is undefined if the step was skipped. The next step's gradients will be
  // `loss_scale_change` times as large.
  virtual void EndStep(const at::Tensor& maxima, double loss_scale_change) = 0;
  // Otherwise EndStep() gets them on the engine's device.
  virtual bool WantsMaximaOnHost() const { return false; }
};

}  // namespace zerod

#endif  // ZEROD_LAYER_HOOKS_H_
