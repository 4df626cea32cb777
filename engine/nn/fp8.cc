#include "zerod/fp8.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <mutex>

#include "engine/check.h"
#include "engine/kernels/kernels.h"
#include "engine/kernels/products.h"
#include "engine/nn/linear_function.h"
#include "engine/torch_compat/operators.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/gradient_reducer.h"

namespace zerod {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The columns of the history.
enum Role : int64_t { kInput, kWeight, kGradient, kRoles };

// A matrix in FP8, which stands for `values * inverse_scale`. The left side of a product needs its
// `values`, and the right side its `transposed`.
using Quantized = kernels::RoundedToFp8;

Quantized Transposed(const Quantized& matrix) {
  return {matrix.transposed, matrix.values, matrix.inverse_scale, matrix.maximum};
}

Quantized Quantize(const at::Tensor& matrix, at::ScalarType type, double past_maximum,
                   kernels::Fp8Layouts layouts, const at::Tensor& findings) {
  Quantized result = kernels::RoundToFp8(matrix.contiguous(), static_cast<float>(past_maximum),
                                         type, layouts, findings);
  if (layouts.transposed && !result.transposed.defined()) result.transposed = result.values.t();
  return result;
}

void WarnOfShape(int64_t inner, int64_t columns) {
  static std::once_flag once;
  std::call_once(once, [&] {
    std::cerr << "zerod: FP8 is emulated in a layer of " << inner << " by " << columns
              << ", and in any other whose sides are not multiples of " << kernels::kFp8Alignment
              << '\n';
  });
}

// Into `out`, if that is defined.
at::Tensor Fp8Product(const Quantized& left, const Quantized& right, at::ScalarType type,
                      at::Tensor out = {}) {
  // One side may be padded with zeros.
  const int64_t inner = std::min(left.values.size(1), right.transposed.size(1));
  const at::Tensor rows = left.values.narrow(1, 0, inner);
  const at::Tensor columns = right.transposed.narrow(1, 0, inner).t();
  if (Fp8IsNative(rows.device())) {
    if (inner % kernels::kFp8Alignment == 0 && columns.size(1) % kernels::kFp8Alignment == 0) {
      if (!out.defined()) out = rows.new_empty({rows.size(0), columns.size(1)}, type);
      return ScaledProduct(out, rows, columns, left.inverse_scale, right.inverse_scale);
    }
    WarnOfShape(inner, columns.size(1));
  }
  // Every FP8 number is a number of bf16, which a GPU multiplies far faster than fp32.
  const at::Tensor product =
      rows.is_cuda() ? at::mm(rows.to(at::kBFloat16), columns.to(at::kBFloat16), at::kFloat)
                     : kernels::Multiply(rows.to(at::kFloat), columns.to(at::kFloat));
  product.mul_(left.inverse_scale * right.inverse_scale);
  return out.defined() ? out.copy_(product) : product.to(type);
}

struct Fp8Function : torch::autograd::Function<Fp8Function> {
  // What autograd need not know of.
  struct Settings {
    std::vector<double> past_maxima;  // By role.
    // Each layer's maxima_. Backward raises them, so a forward alone leaves no trace.
    c10::List<c10::List<at::Tensor>> amax;
    WeightLayout layout;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            at::TensorList weights, const Settings& settings) {
    const PlainOps plain;
    // A row for each role, and one for this cast of the weight, which backward repeats.
    const at::Tensor findings = kernels::NewFp8Findings(kRoles + 1, rows.device());
    const Quantized input = Quantize(
        rows, at::kFloat8_e4m3fn, settings.past_maxima[kInput],
        {.transposed = std::ranges::any_of(weights, &at::Tensor::requires_grad)}, findings[kInput]);
    // Every FP8 number is a number of the rows' own type too.
    at::Tensor kept = input.transposed;
    if (kept.defined() && kept.scalar_type() == at::kFloat) kept = kept.to(rows.scalar_type());
    variable_list saved = {kept, input.inverse_scale, findings};
    saved.insert(saved.end(), weights.begin(), weights.end());
    context->save_for_backward(saved);
    context->saved_data["past_maxima"] = settings.past_maxima;
    context->saved_data["amax"] = settings.amax;
    context->saved_data["layout"] = static_cast<int64_t>(settings.layout);
    return Fp8Product(input,
                      QuantizeWeights(weights, settings, WeightLayout::kInOut, findings[kRoles]),
                      rows.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    ZEROD_REQUIRE(!at::GradMode::is_enabled(), "an FP8 layer cannot be differentiated twice");
    const PlainOps plain;
    const variable_list saved = context->get_saved_variables();
    const Quantized input{{}, saved[0], saved[1]};
    const at::Tensor findings = saved[2].clone();  // The graph may be run again.
    const at::TensorList weights = at::TensorList(saved).slice(3);
    const Settings settings{context->saved_data["past_maxima"].toDoubleVector(),
                            context->saved_data["amax"].to<c10::List<c10::List<at::Tensor>>>(),
                            static_cast<WeightLayout>(context->saved_data["layout"].toInt())};
    bool trains = false;
    for (size_t i = 1; i <= weights.size(); ++i) trains = trains || context->needs_input_grad(i);
    // Rounded again, so that no copy of a sharded weight lives from forward to backward.
    const Quantized weight =
        QuantizeWeights(weights, settings, WeightLayout::kOutIn, findings[kWeight]);
    const Quantized gradient =
        Quantize(gradients[0], at::kFloat8_e5m2, settings.past_maxima[kGradient],
                 {context->needs_input_grad(0), trains}, findings[kGradient]);
    const at::Tensor found = kernels::Fp8Maxima(findings).narrow(0, 0, kRoles);
    for (const c10::List<at::Tensor> amax : settings.amax) {
      amax.resize(1, found);
      if (!amax.get(0).is_same(found)) amax.set(0, at::maximum(amax.get(0), found));
    }

    variable_list result(weights.size() + 2);
    if (context->needs_input_grad(0)) {
      result[0] = Fp8Product(gradient, weight, gradients[0].scalar_type());
    }
    if (!trains) return result;
    const auto product = [&](const at::Tensor& out) {
      return settings.layout == WeightLayout::kInOut
                 ? Fp8Product(Transposed(input), gradient, weights[0].scalar_type(), out)
                 : Fp8Product(Transposed(gradient), input, weights[0].scalar_type(), out);
    };
    if (const std::optional<GradientBuffer> buffer = ClaimJointGradientBuffer(weights)) {
      buffer->is_empty ? product(buffer->tensor) : buffer->tensor.add_(product({}));
    } else {
      std::ranges::copy(Unstacked(product({}), weights), result.begin() + 1);
    }
    return result;
  }

  // As the right side of a product, which has the layout `wanted`.
  static Quantized QuantizeWeights(at::TensorList weights, const Settings& settings,
                                   WeightLayout wanted, const at::Tensor& findings) {
    const bool as_stored = settings.layout == wanted;
    Quantized rounded =
        Quantize(Stacked(weights), at::kFloat8_e4m3fn, settings.past_maxima[kWeight],
                 {.values = !as_stored, .transposed = as_stored}, findings);
    return as_stored ? rounded : Transposed(rounded);
  }
};

// The history is read for each product, so it is kept on the host, wherever it was moved.
at::TensorAccessor<float, 2> OnHost(const at::Tensor& history) {
  if (!history.is_cpu() || history.scalar_type() != at::kFloat) {
    history.set_data(history.to(at::kCPU, at::kFloat));
  }
  return history.accessor<float, 2>();
}

}  // namespace

// A CPU has a scaled product too, but it is far slower than widening.
bool Fp8IsNative(at::Device device) {
  if (device.is_cpu()) return false;
  thread_local std::map<at::DeviceIndex, bool> known;
  const auto [entry, is_new] = known.emplace(device.index(), true);
  if (!is_new) return entry->second;
  const PlainOps plain;
  const at::Tensor one = at::ones({}, at::device(device).dtype(at::kFloat));
  const at::Tensor matrix = one.expand({16, 16}).contiguous().to(at::kFloat8_e4m3fn);
  try {
    ScaledProduct(one.new_empty({16, 16}), matrix, matrix.t(), one, one);
  } catch (const c10::Error&) {
    entry->second = false;
  }
  return entry->second;
}

Fp8LinearImpl::Fp8LinearImpl(const torch::nn::LinearOptions& options, const Fp8Options& fp8,
                             WeightLayout layout)
    : LinearImpl(options, layout), fp8(fp8) {
  ZEROD_REQUIRE(fp8.history > 0, "an FP8 history must be at least 1 step long, not ", fp8.history);
  amax_history = register_buffer("amax_history", at::zeros({fp8.history, kRoles}, at::kFloat));
}

at::Tensor Fp8LinearImpl::TakeMaxima() {
  if (maxima_.empty()) return at::zeros(kRoles, at::device(weight.device()).dtype(at::kFloat));
  const at::Tensor taken = maxima_.get(0);
  maxima_.clear();
  return taken;
}

void Fp8LinearImpl::EndStep(const at::Tensor& maxima, double loss_scale_change) {
  const PlainOps plain;
  auto history = OnHost(amax_history);
  const at::Tensor on_host =
      maxima.defined() ? maxima.to(at::kCPU, at::kFloat) : at::zeros(kRoles, at::kFloat);
  const auto latest = on_host.accessor<float, 1>();
  // A step in which the layer did not run is no part of its history.
  const bool ran = latest[kInput] > 0 || latest[kWeight] > 0 || latest[kGradient] > 0;
  for (int64_t step = history.size(0) - 1; step >= 0; --step) {
    for (int64_t role = 0; ran && role < kRoles; ++role) {
      const float newest = std::isfinite(latest[role]) ? latest[role] : 0;
      history[step][role] = step > 0 ? history[step - 1][role] : newest;
    }
    history[step][kGradient] *= static_cast<float>(loss_scale_change);
  }
}

at::Tensor Fp8LinearImpl::Multiply(const at::Tensor& rows) {
  return MultiplyInFp8({this}, rows.to(ComputeType(rows)), bias);
}

at::Tensor MultiplyInFp8(const std::vector<LinearImpl*>& layers, const at::Tensor& rows,
                         const at::Tensor& bias) {
  Fp8Function::Settings settings{std::vector<double>(kRoles), c10::List<c10::List<at::Tensor>>(),
                                 layers[0]->layout};
  variable_list weights;
  for (LinearImpl* linear : layers) {
    const auto& layer = dynamic_cast<const Fp8LinearImpl&>(*linear);
    weights.push_back(layer.weight);
    settings.amax.push_back(layer.maxima_);
    const auto history = OnHost(layer.amax_history);
    for (int64_t step = 0; step < (layer.fp8.use_latest ? 1 : history.size(0)); ++step) {
      for (int64_t role = 0; role < kRoles; ++role) {
        settings.past_maxima[role] =
            std::max<double>(settings.past_maxima[role], history[step][role]);
      }
    }
  }
  const at::Tensor product = Fp8Function::apply(rows, at::TensorList(weights), settings);
  return bias.defined() ? product + bias.to(rows.scalar_type()) : product;
}

}  // namespace zerod
