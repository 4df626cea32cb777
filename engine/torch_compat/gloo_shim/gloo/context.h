// LibTorch has Gloo compiled in but ships none of its headers. This folder declares just enough for
// ProcessGroupGloo.hpp to compile; zerod calls nothing in it.

#ifndef ZEROD_GLOO_SHIM_CONTEXT_H_
#define ZEROD_GLOO_SHIM_CONTEXT_H_

#include <chrono>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
  std::chrono::milliseconds getTimeout() const;
};

}  // namespace gloo

#endif  // ZEROD_GLOO_SHIM_CONTEXT_H_
