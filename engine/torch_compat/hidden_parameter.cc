#include "engine/torch_compat/hidden_parameter.h"

#include <string>

#include "absl/base/no_destructor.h"
#include "engine/torch_compat/dispatch_keys.h"
#include "zerod/error.h"

namespace zerod {
namespace {

// TensorImpl has no setter for its keys.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& Keys(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->*(&KeyAccess::key_set_);
  }
};

// Nor has StorageImpl a way to undo its lock, in older releases. An explicit instantiation may name
// a private member.
bool c10::StorageImpl::* LockFlag();
template <bool c10::StorageImpl::* kFlag>
struct LockAccess {
  friend bool c10::StorageImpl::* LockFlag() { return kFlag; }
};
template struct LockAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void ClearLock(auto& storage) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    storage.clear_data_ptr_access_error_msg_();
  } else {
    storage.*LockFlag() = false;
  }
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
      " while it is sharded. Use it inside its unit's forward() or Run(), called on the "
      "zerod::Unit and not on its base class; through Engine::Forward if it is in no unit; or "
      "inside a GatherScope"));
}

}  // namespace

bool IsHidden(const at::Tensor& parameter) { return parameter.key_set().has(kHiddenKey); }

void Hide(const at::Tensor& parameter) {
  static const absl::NoDestructor claim(
      ClaimDispatchKey(kHiddenKey, torch::CppFunction::makeFromBoxedFunction<&RefuseUse>()));
  KeyAccess::Keys(parameter) = parameter.key_set().add(kHiddenKey);
}

void Show(const at::Tensor& parameter) {
  KeyAccess::Keys(parameter) = parameter.key_set().remove(kHiddenKey);
}

void Lock(const c10::Storage& storage, const std::string& owner) {
  storage.set_nbytes(0);
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "the weights of " + owner +
      " are sharded. Read them inside a GatherScope, and clone what you keep. If this is backward, "
      "a tensor left the unit without being in its result");
}

void Unlock(const c10::Storage& storage, const at::Tensor& buffer) {
  ClearLock(*storage.unsafeGetStorageImpl());
  storage.set_data_ptr_noswap({buffer.data_ptr(), buffer.device()});
  storage.set_nbytes(buffer.nbytes());
}

void PointAt(const at::Tensor& parameter, const c10::Storage& storage, at::ScalarType dtype,
             at::IntArrayRef shape, int64_t offset) {
  const at::TensorOptions options = at::device(storage.device()).dtype(dtype);
  const at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  view.unsafeGetTensorImpl()->set_storage_offset(offset);
  Show(parameter);
  parameter.set_data(view);
}

c10::Storage EmptyStorage(at::Device device, void* context, c10::DeleterFnPtr deleter) {
  return {c10::Storage::use_byte_size_t(), 0, at::DataPtr(nullptr, context, deleter, device)};
}

void* StorageContext(const c10::Storage& storage, c10::DeleterFnPtr deleter) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<void>(deleter);
}

}  // namespace zerod
