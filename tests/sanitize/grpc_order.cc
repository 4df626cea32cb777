// The thread sanitizer cannot see either that gRPC completes a batch of operations only after it
// was started, since no Mutex need lie between the two. These tell it, as in abseil_order.cc.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <cstddef>
#include <utility>

#include "absl/status/status.h"
#include "grpc/grpc.h"

struct grpc_cq_completion;

namespace {

// The library's function that has the name of `own`.
template <typename Function>
Function* Original(Function* own) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(own), &info);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, info.dli_sname));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto original = Original(grpc_call_start_batch);
  __tsan_release(tag);
  return original(call, ops, nops, tag, reserved);
}

// NOLINTNEXTLINE(misc-use-internal-linkage)
void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* done_argument,
                    grpc_cq_completion* storage, bool internal) {
  static const auto original = Original(grpc_cq_end_op);
  __tsan_acquire(tag);
  original(queue, tag, std::move(error), done, done_argument, storage, internal);
}
// NOLINTEND(readability-identifier-naming)
