// This folder holds every use of LibTorch's private parts, which change between releases. Each file
// has a test in tests/engine/torch_compat/, and `scripts/wheel-build` builds against any release.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_VERSION_H_
#define ZEROD_ENGINE_TORCH_COMPAT_VERSION_H_

#include <torch/version.h>

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR < 210
#error "zerod needs PyTorch 2.10 or later"
#elif TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR > 216
#pragma message("zerod has been tested up to PyTorch 2.16. Check this build with zerod-selftest")
#endif

#endif  // ZEROD_ENGINE_TORCH_COMPAT_VERSION_H_
