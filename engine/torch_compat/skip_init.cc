#include "engine/torch_compat/skip_init.h"

#include "absl/base/no_destructor.h"
#include "engine/torch_compat/dispatch_keys.h"

namespace zerod {
namespace {

// For in-place operations that return their first argument.
void SkipOnParameters(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const size_t arguments = op.schema().arguments().size();
  const at::Tensor& self = torch::jit::peek(stack, 0, arguments).toTensor();
  if (self.requires_grad() && self.is_leaf()) {
    torch::jit::drop(stack, arguments - 1);
  } else {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kSkipInitKey),
                       stack);
  }
}

struct SkipInitKernels {
  SkipInitKernels() {
    for (const char* name : {"uniform_", "normal_", "fill_.Scalar", "zero_"}) {
      fills.impl(name, torch::CppFunction::makeFromBoxedFunction<&SkipOnParameters>());
    }
  }

  std::unique_ptr<torch::Library> others =
      ClaimDispatchKey(kSkipInitKey, torch::CppFunction::makeFallthrough());
  torch::Library fills{torch::Library::IMPL, "aten", kSkipInitKey, __FILE__, __LINE__};
};

}  // namespace

bool SkipsInit() { return c10::impl::tls_is_dispatch_key_included(kSkipInitKey); }

void SetSkipsInit(bool skips) {
  static const absl::NoDestructor<SkipInitKernels> kernels;
  c10::impl::tls_set_dispatch_key_included(kSkipInitKey, skips);
}

}  // namespace zerod
