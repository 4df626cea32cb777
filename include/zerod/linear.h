// A linear layer made for sharded weights.

#ifndef ZEROD_LINEAR_H_
#define ZEROD_LINEAR_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/options/linear.h>

#include <memory>
#include <optional>

namespace zerod {

enum class WeightLayout {
  kOutIn,  // As torch::nn::Linear.
  kInOut,  // As GPT-2's Conv1D.
};

// The ZeRO-3 linear. It computes what torch::nn::Linear does, but
//  - it keeps no copy of the weight for backward, not even under autocast;
//  - backward computes in the type that forward had, whatever autocast says by then;
//  - it writes the weight's gradient straight into the engine's buffer;
//  - it works on a sharded weight under functorch's transforms, whose graph owns a copy.
class LinearImpl : public torch::nn::Module {
 public:
  // Adds scale * b(a(dropout(input))) to the output.
  struct Adapter {
    std::shared_ptr<LinearImpl> a;
    std::shared_ptr<LinearImpl> b;
    double scale = 1;
    double dropout = 0;
  };

  explicit LinearImpl(const torch::nn::LinearOptions& options,
                      WeightLayout layout = WeightLayout::kOutIn);
  LinearImpl(int64_t in_features, int64_t out_features)
      : LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}

  at::Tensor forward(const at::Tensor& input);

  const torch::nn::LinearOptions options;
  const WeightLayout layout;
  at::Tensor weight;
  at::Tensor bias;                 // Undefined if there is none.
  std::optional<Adapter> adapter;  // See zerod/lora.h.

 protected:
  // The layer on a matrix of rows.
  virtual at::Tensor Multiply(const at::Tensor& rows);
  // Autocast's type if it is on, and otherwise that of `rows`.
  at::ScalarType ComputeType(const at::Tensor& rows) const;

 private:
  at::Tensor MultiplyAndAdapt(const at::Tensor& rows);
};
TORCH_MODULE(Linear);

}  // namespace zerod

#endif  // ZEROD_LINEAR_H_
