#include "zerod/fp8.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <mutex>

#include "engine/check.h"
#include "engine/kernels/kernels.h"
#include "engine/torch_compat/operators.h"
#include "engine/torch_compat/plain_ops.h"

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

Quantized Quantize(const at::Tensor& matrix, at::ScalarType type, const at::Tensor& past_maximum,
                   kernels::Fp8Layouts layouts) {
  Quantized result = kernels::RoundToFp8(matrix.contiguous(), past_maximum, type, layouts);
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

at::Tensor Product(const Quantized& left, const Quantized& right, at::ScalarType type) {
  // One side may be padded with zeros.
  const int64_t inner = std::min(left.values.size(1), right.transposed.size(1));
  const at::Tensor rows = left.values.narrow(1, 0, inner);
  const at::Tensor columns = right.transposed.narrow(1, 0, inner).t();
  if (Fp8IsNative(rows.device())) {
    if (inner % kernels::kFp8Alignment == 0 && columns.size(1) % kernels::kFp8Alignment == 0) {
      return ScaledProduct(rows, columns, left.inverse_scale, right.inverse_scale, type);
    }
    WarnOfShape(inner, columns.size(1));
  }
  // Every FP8 number is a number of bf16, which a GPU multiplies far faster than fp32.
  const at::Tensor product =
      rows.is_cuda() ? at::mm(rows.to(at::kBFloat16), columns.to(at::kBFloat16), at::kFloat)
                     : at::mm(rows.to(at::kFloat), columns.to(at::kFloat));
  return product.mul_(left.inverse_scale * right.inverse_scale).to(type);
}

struct Fp8Function : torch::autograd::Function<Fp8Function> {
  // What autograd need not know of.
  struct Settings {
    at::Tensor past_maxima;
    at::Tensor amax;  // Raised by backward, so a forward alone leaves no trace.
    WeightLayout layout;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, const Settings& settings) {
    const PlainOps plain;
    const Quantized input = Quantize(rows, at::kFloat8_e4m3fn, settings.past_maxima[kInput],
                                     {.transposed = weight.requires_grad()});
    // Every FP8 number is a number of the rows' own type too.
    at::Tensor kept = input.transposed;
    if (kept.defined() && kept.scalar_type() == at::kFloat) kept = kept.to(rows.scalar_type());
    context->save_for_backward(
        {kept, input.inverse_scale, input.maximum, weight, settings.past_maxima});
    context->saved_data["amax"] = settings.amax;
    context->saved_data["layout"] = static_cast<int64_t>(settings.layout);
    return Product(input, QuantizeWeight(weight, settings, WeightLayout::kInOut),
                   rows.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    ZEROD_REQUIRE(!at::GradMode::is_enabled(), "an FP8 layer cannot be differentiated twice");
    const PlainOps plain;
    const variable_list saved = context->get_saved_variables();
    const Quantized input{{}, saved[0], saved[1], saved[2]};
    const Settings settings{saved[4], context->saved_data["amax"].toTensor(),
                            static_cast<WeightLayout>(context->saved_data["layout"].toInt())};
    // Rounded again, so that no copy of a sharded weight lives from forward to backward.
    const Quantized weight = QuantizeWeight(saved[3], settings, WeightLayout::kOutIn);
    const Quantized gradient =
        Quantize(gradients[0], at::kFloat8_e5m2, settings.past_maxima[kGradient],
                 {context->needs_input_grad(0), context->needs_input_grad(1)});
    settings.amax.copy_(
        at::maximum(settings.amax, at::stack({input.maximum, weight.maximum, gradient.maximum})));

    variable_list result(3);
    if (context->needs_input_grad(0)) {
      result[0] = Product(gradient, weight, gradients[0].scalar_type());
    }
    if (context->needs_input_grad(1)) {
      result[1] = settings.layout == WeightLayout::kInOut
                      ? Product(Transposed(input), gradient, saved[3].scalar_type())
                      : Product(Transposed(gradient), input, saved[3].scalar_type());
    }
    return result;
  }

  // As the right side of a product, which has the layout `wanted`.
  static Quantized QuantizeWeight(const at::Tensor& weight, const Settings& settings,
                                  WeightLayout wanted) {
    const bool as_stored = settings.layout == wanted;
    Quantized rounded = Quantize(weight, at::kFloat8_e4m3fn, settings.past_maxima[kWeight],
                                 {.values = !as_stored, .transposed = as_stored});
    return as_stored ? rounded : Transposed(rounded);
  }
};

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
    ScaledProduct(matrix, matrix.t(), one, one, at::kFloat);
  } catch (const c10::Error&) {
    entry->second = false;
  }
  return entry->second;
}

Fp8LinearImpl::Fp8LinearImpl(const torch::nn::LinearOptions& options, const Fp8Options& fp8,
                             WeightLayout layout)
    : LinearImpl(options, layout), fp8(fp8), maxima_(at::zeros(kRoles, at::kFloat)) {
  ZEROD_REQUIRE(fp8.history > 0, "an FP8 history must be at least 1 step long, not ", fp8.history);
  amax_history = register_buffer("amax_history", at::zeros({fp8.history, kRoles}, at::kFloat));
}

at::Tensor Fp8LinearImpl::TakeMaxima() {
  at::Tensor taken = maxima_.clone();
  maxima_.zero_();
  return taken;
}

void Fp8LinearImpl::EndStep(const at::Tensor& maxima, double loss_scale_change) {
  const PlainOps plain;
  if (maxima.defined()) {
    // A step in which the layer did not run is no part of its history.
    at::Tensor shifted = amax_history.roll(1, 0);
    shifted[0].copy_(maxima.nan_to_num(0, 0));
    amax_history.copy_(at::where((maxima > 0).any(), shifted, amax_history));
  }
  amax_history.select(1, kGradient).mul_(loss_scale_change);
}

at::Tensor Fp8LinearImpl::Multiply(const at::Tensor& rows) {
  const at::ScalarType type = ComputeType(rows);
  if (maxima_.device() != rows.device()) maxima_ = maxima_.to(rows.device());
  const at::Tensor past = fp8.use_latest ? amax_history[0].clone() : amax_history.amax(0);
  const at::Tensor product = Fp8Function::apply(
      rows.to(type), weight, Fp8Function::Settings{past.to(at::kFloat), maxima_, layout});
  return bias.defined() ? product + bias.to(type) : product;
}

}  // namespace zerod
