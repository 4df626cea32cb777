// Passing an error up to the caller.

#ifndef ZEROD_CORE_STATUS_MACROS_H_
#define ZEROD_CORE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

// Returns from the enclosing function if `expression`, an absl::Status, is an error.
#define ZEROD_RETURN_IF_ERROR(expression)                               \
  do {                                                                  \
    if (absl::Status zerod_status = (expression); !zerod_status.ok()) { \
      return zerod_status;                                              \
    }                                                                   \
  } while (false)

// Moves the value of an absl::StatusOr into `target`, which may be a declaration, or returns its
// error.
#define ZEROD_ASSIGN_OR_RETURN(target, expression) \
  ZEROD_ASSIGN_OR_RETURN_IMPL(ZEROD_CONCAT(zerod_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ZEROD_ASSIGN_OR_RETURN_IMPL(result, target, expression) \
  auto result = (expression);                                   \
  if (!result.ok()) return std::move(result).status();          \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ZEROD_CONCAT(a, b) ZEROD_CONCAT_IMPL(a, b)
#define ZEROD_CONCAT_IMPL(a, b) a##b

#endif  // ZEROD_CORE_STATUS_MACROS_H_
