#include "worker/engine/hidden_parameter.h"

#include <torch/library.h>

#include <string>

#include "zerod/error.h"

namespace zerod {
namespace {

// LibTorch sets this key aside for tensors without data, and registers nothing under it.
constexpr c10::DispatchKey kHiddenKey = c10::DispatchKey::Fake;

// TensorImpl has no setter for its keys.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& Keys(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->*(&KeyAccess::key_set_);
  }
};

void MoveVersion(const at::Tensor& tensor, int by) {
  c10::VariableVersion counter = tensor.unsafeGetTensorImpl()->version_counter();
  counter.set_version(static_cast<int64_t>(counter.current_version()) + by);
}

void RefuseUse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::string name = "a parameter";
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    if (value.isTensor() && value.toTensor().defined() && IsHidden(value.toTensor()) &&
        !value.toTensor().name().empty()) {
      name = "the parameter " + value.toTensor().name();
    }
  }
  throw UsageError(c10::str(
      op.schema().name(), " was given ", name,
      " while it is sharded. Use it inside its unit's forward() or Run(), through Engine::Forward "
      "if it is in no unit, or inside a GatherScope"));
}

TORCH_LIBRARY_IMPL(_, Fake, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RefuseUse>());
}

}  // namespace

bool IsHidden(const at::Tensor& parameter) { return parameter.key_set().has(kHiddenKey); }

void Hide(const at::Tensor& parameter) {
  if (IsHidden(parameter)) return;
  KeyAccess::Keys(parameter) = parameter.key_set().add(kHiddenKey);
  MoveVersion(parameter, 1);
}

void Show(const at::Tensor& parameter) {
  if (!IsHidden(parameter)) return;
  KeyAccess::Keys(parameter) = parameter.key_set().remove(kHiddenKey);
  MoveVersion(parameter, -1);
}

int64_t ShownVersion(const at::Tensor& parameter) {
  return parameter._version() - (IsHidden(parameter) ? 1 : 0);
}

void PointAt(const at::Tensor& parameter, const c10::Storage& storage, at::ScalarType dtype,
             int64_t offset) {
  const at::TensorOptions options = at::device(storage.device()).dtype(dtype);
  const at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(parameter.sizes());
  view.unsafeGetTensorImpl()->set_storage_offset(offset);
  Show(parameter);
  parameter.set_data(view);
}

c10::Storage EmptyStorage(at::Device device, void* context, c10::DeleterFnPtr deleter) {
  return {c10::Storage::use_byte_size_t(), 0, at::DataPtr(nullptr, context, deleter, device)};
}

}  // namespace zerod
