// How a template fails, and the limits at which it does. Errors are exceptions inside the
// interpreter, and become a status in template.cc.

#ifndef ZEROD_DATA_JINJA_ERROR_H_
#define ZEROD_DATA_JINJA_ERROR_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

namespace zerod::jinja {

// A fuzzer must meet the limits often, and would take a minute to.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
inline constexpr size_t kLimitDivisor = 1000;
#else
inline constexpr size_t kLimitDivisor = 1;
#endif

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr size_t kMaxNameBytes = 256;
inline constexpr size_t kMaxValueBytes = (size_t{64} << 20) / kLimitDivisor;  // And of the output.
inline constexpr int kMaxNesting = 200;   // Of tags, expressions and values.
inline constexpr int kMaxCallDepth = 64;  // Of macros, and of filters.
inline constexpr int kMaxEvaluationDepth = 1000;
inline constexpr size_t kMaxSteps = 50'000'000 / kLimitDivisor;
inline constexpr int64_t kMaxRange = 100'000;

struct Error {
  std::string message;
  int line = 0;  // 0 until something that knows it has caught the error.
};

template <typename... Parts>
[[noreturn]] void FailAt(int line, const Parts&... parts) {
  throw Error{absl::StrCat(parts...), line};
}

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  FailAt(0, parts...);
}

inline void CheckSize(size_t bytes) {
  if (bytes > kMaxValueBytes) Fail("a value or the output exceeds ", kMaxValueBytes >> 20, " MiB");
}

// One level of a recursion that must not overflow the stack.
class Nested {
 public:
  Nested(int& depth, int limit, int line) : depth_(depth) {
    if (depth_ >= limit) FailAt(line, "nested more than ", limit, " deep");
    ++depth_;
  }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested() { --depth_; }

 private:
  int& depth_;
};

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_ERROR_H_
