#include "engine/kernels/products.h"

#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "engine/kernels/call.h"
#include "engine/kernels/cpu/product_loops.h"
#include "host/host.h"

namespace zerod::kernels {
namespace {

constexpr int64_t kProductsWorthAThread = int64_t{1} << 20;
constexpr int64_t kWholeTiles = 96;  // In either direction, on any instruction set.

bool IsAmd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Not a tensor of Python's own class, or another that has no elements to read.
bool IsDense(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch() && !tensor.is_neg();
}

bool IsWidened(const at::Tensor& left, const at::Tensor& right) {
  return left.scalar_type() == at::kFloat && right.element_size() == 2;
}

bool GoesToOwnKernel(const at::Tensor& left, const at::Tensor& right) {
  return IsDense(left) && IsDense(right) && (HasOwnProduct(left) || IsWidened(left, right));
}

at::Tensor WithAUnitStride(const at::Tensor& matrix) {
  return matrix.stride(0) == 1 || matrix.stride(1) == 1 ? matrix : matrix.contiguous();
}

cpu::Matrix MatrixOf(const at::Tensor& t) {
  return {TypeOf(t), t.data_ptr(), t.size(0), t.size(1), t.stride(0), t.stride(1)};
}

void RunOwnKernel(const at::Tensor& out, at::Tensor left, at::Tensor right, bool add) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0),
              "cannot multiply matrices of ", left.sizes(), " and ", right.sizes());
  TORCH_CHECK(out.is_cpu() && out.sizes() == at::IntArrayRef({left.size(0), right.size(1)}) &&
              (out.stride(1) == 1 || out.size(1) == 1));
  if (left.size(1) == 0 && !add) out.zero_();
  if (out.numel() == 0 || left.size(1) == 0) return;  // An empty tensor has no address.
  right = WithAUnitStride(IsWidened(left, right) ? right : right.to(left.scalar_type()));
  left = WithAUnitStride(left);
  const cpu::Matrix c = MatrixOf(out);
  const cpu::Matrix a = MatrixOf(left);
  const cpu::Matrix b = MatrixOf(right);
  // Each thread packs all of one side, so the other is the one to cut.
  const int64_t longer = std::max(c.rows, c.columns);
  const int64_t parts = std::clamp<int64_t>(
      std::min(out.numel() * a.columns / kProductsWorthAThread, DivideUp(longer, kWholeTiles)), 1,
      at::get_num_threads());
  const at::Tensor rooms =
      at::empty({parts, Range{0, cpu::ProductRoom(c)}.Padded().end}, at::kFloat);
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    float* const room = rooms.mutable_data_ptr<float>() + begin * rooms.stride(0);
    const Range own{cpu::EvenPart(longer, kWholeTiles, parts, begin).begin,
                    cpu::EvenPart(longer, kWholeTiles, parts, end - 1).end};
    if (longer == c.rows) return cpu::Multiply(c.Rows(own), a.Rows(own), b, add, room);
    cpu::Multiply(c.Columns(own), a, b.Columns(own), add, room);
  });
}

}  // namespace

bool HasOwnProduct(const at::Tensor& tensor) {
  static const bool has_bf16 = InspectHost().fastest_precision == Precision::kBf16;
  const at::ScalarType type = tensor.scalar_type();
  return tensor.is_cpu() && (type == at::kHalf || (type == at::kBFloat16 && !has_bf16) ||
                             (type == at::kFloat && IsAmd()));
}

void MultiplyInto(at::Tensor out, const at::Tensor& left, const at::Tensor& right, bool add) {
  if (GoesToOwnKernel(left, right)) {
    RunOwnKernel(out, left, right, add);
  } else if (add) {
    out.addmm_(left, right.to(left.scalar_type()));
  } else {
    at::mm_out(out, left, right.to(left.scalar_type()));
  }
}

at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
  if (!GoesToOwnKernel(left, right) || c10::GradMode::is_enabled()) {
    const at::Tensor cast = right.to(left.scalar_type());
    return bias.defined() ? at::addmm(bias, left, cast) : at::mm(left, cast);
  }
  at::Tensor out = left.new_empty({left.size(0), right.size(1)});
  if (bias.defined()) out.copy_(bias);
  RunOwnKernel(out, left, right, bias.defined());
  return out;
}

}  // namespace zerod::kernels
