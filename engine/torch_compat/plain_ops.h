// Shields zerod's own tensor operations from the modes that a user has set.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_PLAIN_OPS_H_
#define ZEROD_ENGINE_TORCH_COMPAT_PLAIN_OPS_H_

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "engine/torch_compat/version.h"

namespace zerod {

// While it lives, tensor operations are free of the caller's modes: autograd, inference mode,
// autocast, functorch and Python's dispatch modes. zerod's own buffers are handled under one.
class PlainOps {
  c10::InferenceMode not_inference_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_modes_{
      c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                           c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot})};
};

class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset};
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_PLAIN_OPS_H_
