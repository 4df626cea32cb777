// A linear layer that multiplies in FP8.

#ifndef ZEROD_FP8_H_
#define ZEROD_FP8_H_

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "zerod/layer_hooks.h"
#include "zerod/linear.h"

namespace zerod {

struct Fp8Options {
  int64_t history = 16;     // Steps whose amax is kept.
  bool use_latest = false;  // Scale by the latest maximum, not by the history's largest.
};

// Whether `device` multiplies in FP8 itself. Elsewhere values are rounded to FP8 and multiplied in
// a wider type, which gives the same training and no gain in speed.
bool Fp8IsNative(at::Device device);

// A linear layer with delayed scaling. The input and the weight are rounded to E4M3, and the
// output's gradient to E5M2, each scaled by its amax in earlier steps; with no history yet, by
// its own. Larger values saturate, but Inf and NaN survive, so that an overflow is still seen.
class Fp8LinearImpl : public LinearImpl, public MaximaTracker {
 public:
  explicit Fp8LinearImpl(const torch::nn::LinearOptions& options, const Fp8Options& fp8 = {},
                         WeightLayout layout = WeightLayout::kOutIn);
  Fp8LinearImpl(int64_t in_features, int64_t out_features)
      : Fp8LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}

  at::Tensor TakeMaxima() override;
  void EndStep(const at::Tensor& maxima, double loss_scale_change) override;
  bool WantsMaximaOnHost() const override { return true; }

  const Fp8Options fp8;
  // A buffer: a row a step, the latest first, with the amax of input, weight and gradient.
  // Once the layer has run, it is in host memory.
  at::Tensor amax_history;

 protected:
  at::Tensor Multiply(const at::Tensor& rows) override;

 private:
  friend at::Tensor MultiplyInFp8(const std::vector<LinearImpl*>& layers, const at::Tensor& rows,
                                  const at::Tensor& bias);

  c10::List<at::Tensor> maxima_;  // One tensor, or none. Graphs share the list.
};
TORCH_MODULE(Fp8Linear);

}  // namespace zerod

#endif  // ZEROD_FP8_H_
