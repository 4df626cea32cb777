// The dispatch keys that zerod takes. LibTorch gives out none to libraries, and each of its other
// keys has, or is promised to, a feature. Under these two it registers nothing.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_DISPATCH_KEYS_H_
#define ZEROD_ENGINE_TORCH_COMPAT_DISPATCH_KEYS_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <memory>
#include <utility>

#include "engine/check.h"
#include "engine/torch_compat/version.h"

namespace zerod {

// On a parameter while it is sharded.
inline constexpr c10::DispatchKey kHiddenKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
// On a thread while it builds a model with no initial values.
inline constexpr c10::DispatchKey kSkipInitKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Registers `fallback` for every operator, for as long as the result lives. Call it when the key is
// first needed: if another library has the key, it throws, and at load time that would abort.
inline std::unique_ptr<torch::Library> ClaimDispatchKey(c10::DispatchKey key,
                                                        torch::CppFunction fallback) {
  ZEROD_REQUIRE(!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key),
                "zerod needs the dispatch key ", key,
                ", but another library in this process has taken it");
  auto library =
      std::make_unique<torch::Library>(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  library->fallback(std::move(fallback));
  return library;
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_DISPATCH_KEYS_H_
