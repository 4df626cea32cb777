// Errors in code that works on tensors are exceptions, as in LibTorch.

#ifndef ZEROD_ENGINE_CHECK_H_
#define ZEROD_ENGINE_CHECK_H_

#include <c10/util/StringUtil.h>

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "zerod/error.h"

// Throws a UsageError. The message's parts are evaluated only then.
#define ZEROD_REQUIRE(condition, ...)                     \
  do {                                                    \
    if (const bool zerod_ok(condition); !zerod_ok) {      \
      throw ::zerod::UsageError(::c10::str(__VA_ARGS__)); \
    }                                                     \
  } while (false)

namespace zerod {

inline void ThrowIfError(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status)) throw UsageError(message);
  if (absl::IsUnavailable(status)) throw PeerLostError(message);
  throw Error(message);
}

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_CHECK_H_
