#include "zerod/fp8.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>

#include "worker/comm/check.h"
#include "worker/comm/plain_ops.h"
#include "worker/kernels/kernels.h"

namespace zerod {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The columns of the history.
enum Role : int64_t { kInput, kWeight, kGradient, kRoles };

// A tensor in FP8. It stands for `data * inverse_scale`.
struct Quantized {
  at::Tensor data;           // On a CPU, its FP8 numbers are held in a wider type.
  at::Tensor inverse_scale;  // An fp32 scalar. NaN if the tensor was not finite.
  at::Tensor maximum;        // Of the tensor itself.

  Quantized t() const { return {data.t(), inverse_scale, maximum}; }
};

Quantized Quantize(const at::Tensor& tensor, at::ScalarType type, const at::Tensor& past_maximum) {
  const float largest = kernels::LargestFp8(type);
  const auto own_maximum = [&] {
    return tensor.numel() == 0 ? at::zeros_like(past_maximum) : tensor.abs().amax().to(at::kFloat);
  };
  const auto scale_for = [&](const at::Tensor& maximum) {
    return at::where(maximum > 0, largest / maximum, 1).clamp_max(0x1p100);
  };
  at::Tensor data, scale, maximum;
  if (tensor.is_cpu()) {
    scale = scale_for(past_maximum.item<float>() > 0 ? past_maximum : own_maximum());
    const kernels::RoundedToFp8 rounded =
        kernels::RoundToFp8(tensor.contiguous(), scale.item<float>(), type);
    data = rounded.values;
    maximum = at::scalar_tensor(rounded.maximum, at::kFloat);
  } else {
    // The same, without reading a value on the host, which would wait for the device.
    maximum = own_maximum();
    scale = scale_for(at::where(past_maximum > 0, past_maximum, maximum));
    data = (tensor.to(at::kFloat) * scale).clamp_(-largest, largest).to(type);
  }
  // maximum * 0 is 0, or NaN: saturation must not hide an overflow.
  return {data, 1 / scale + maximum * 0, maximum};
}

at::Tensor Product(const Quantized& left, const Quantized& right, at::ScalarType type) {
  // cuBLAS takes a row-major and a column-major matrix, with sides that divide by 16.
  if (Fp8IsNative(left.data.device()) && right.data.size(0) % 16 == 0 &&
      right.data.size(1) % 16 == 0) {
    return at::_scaled_mm(left.data.contiguous(), right.data.t().contiguous().t(),
                          left.inverse_scale, right.inverse_scale, {}, {}, type);
  }
  return at::mm(left.data.to(at::kFloat), right.data.to(at::kFloat))
      .mul_(left.inverse_scale * right.inverse_scale)
      .to(type);
}

struct Fp8Function : torch::autograd::Function<Fp8Function> {
  // What autograd need not know of.
  struct Settings {
    at::Tensor past_maxima;
    at::Tensor maxima;  // Raised by backward, so a forward alone leaves no trace.
    WeightLayout layout;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, const Settings& settings) {
    const PlainOps plain;
    const Quantized input = Quantize(rows, at::kFloat8_e4m3fn, settings.past_maxima[kInput]);
    // Every FP8 number is a number of the rows' own type too.
    const at::Tensor kept = rows.is_cpu() ? input.data.to(rows.scalar_type()) : input.data;
    context->save_for_backward(
        {kept, input.inverse_scale, input.maximum, weight, settings.past_maxima});
    context->saved_data["maxima"] = settings.maxima;
    context->saved_data["layout"] = static_cast<int64_t>(settings.layout);
    return Product(input, QuantizeWeight(weight, settings), rows.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    ZEROD_REQUIRE(!at::GradMode::is_enabled(), "an FP8 layer cannot be differentiated twice");
    const PlainOps plain;
    const variable_list saved = context->get_saved_variables();
    const Quantized input{saved[0], saved[1], saved[2]};
    const Settings settings{saved[4], context->saved_data["maxima"].toTensor(),
                            static_cast<WeightLayout>(context->saved_data["layout"].toInt())};
    // Rounded again, so that no copy of a sharded weight lives from forward to backward.
    const Quantized weight = QuantizeWeight(saved[3], settings);
    const Quantized gradient =
        Quantize(gradients[0], at::kFloat8_e5m2, settings.past_maxima[kGradient]);
    settings.maxima.copy_(
        at::maximum(settings.maxima, at::stack({input.maximum, weight.maximum, gradient.maximum})));

    variable_list result(3);
    if (context->needs_input_grad(0)) {
      result[0] = Product(gradient, weight.t(), gradients[0].scalar_type());
    }
    if (context->needs_input_grad(1)) {
      result[1] = settings.layout == WeightLayout::kInOut
                      ? Product(input.t(), gradient, saved[3].scalar_type())
                      : Product(gradient.t(), input, saved[3].scalar_type());
    }
    return result;
  }

  static Quantized QuantizeWeight(const at::Tensor& weight, const Settings& settings) {
    const Quantized rounded = Quantize(weight, at::kFloat8_e4m3fn, settings.past_maxima[kWeight]);
    return settings.layout == WeightLayout::kInOut ? rounded : rounded.t();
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
    at::_scaled_mm(matrix, matrix.t(), one, one, {}, {}, at::kFloat);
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
