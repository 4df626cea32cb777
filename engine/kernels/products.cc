#include "engine/kernels/products.h"

#include <ATen/ATen.h>

#include "host/host.h"

namespace zerod::kernels {
namespace {

constexpr int64_t kTile = 1024;

at::Tensor Tile(const at::Tensor& matrix, int64_t row, int64_t column) {
  return matrix.slice(0, row, row + kTile).slice(1, column, column + kTile);
}

void MultiplyWidened(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                     bool add) {
  for (int64_t row = 0; row < out.size(0); row += kTile) {
    for (int64_t column = 0; column < out.size(1); column += kTile) {
      const at::Tensor tile = Tile(out, row, column);
      const at::Tensor sum = add ? tile.to(at::kFloat) : at::zeros(tile.sizes(), at::kFloat);
      for (int64_t inner = 0; inner < left.size(1); inner += kTile) {
        sum.addmm_(Tile(left, row, inner).to(at::kFloat),
                   Tile(right, inner, column).to(at::kFloat));
      }
      tile.copy_(sum);
    }
  }
}

}  // namespace

bool ShouldWiden(const at::Tensor& tensor) {
  static const bool has_bf16 = InspectHost().fastest_precision == Precision::kBf16;
  return tensor.is_cpu() && (tensor.scalar_type() == at::kHalf ||
                             (tensor.scalar_type() == at::kBFloat16 && !has_bf16));
}

void MultiplyInto(at::Tensor out, const at::Tensor& left, const at::Tensor& right, bool add) {
  if (ShouldWiden(out)) {
    MultiplyWidened(out, left, right, add);
  } else if (add) {
    out.addmm_(left, right);
  } else {
    at::mm_out(out, left, right);
  }
}

at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
  if (!ShouldWiden(left) || at::GradMode::is_enabled()) {
    return bias.defined() ? at::addmm(bias, left, right) : at::mm(left, right);
  }
  at::Tensor out = left.new_empty({left.size(0), right.size(1)});
  if (bias.defined()) out.copy_(bias);
  MultiplyWidened(out, left, right, bias.defined());
  return out;
}

}  // namespace zerod::kernels
