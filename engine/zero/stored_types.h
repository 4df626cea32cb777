// What saving and loading must agree on.

#ifndef ZEROD_ENGINE_ZERO_STORED_TYPES_H_
#define ZEROD_ENGINE_ZERO_STORED_TYPES_H_

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <utility>

#include "engine/check.h"

namespace zerod {

// In a manifest's `job`, if the loss scale that it saved was not a dynamic one.
inline constexpr char kStaticScaleKey[] = "static_loss_scale";

inline constexpr std::pair<at::ScalarType, std::string_view> kStoredTypes[] = {
    {at::kFloat, "F32"}, {at::kBFloat16, "BF16"}, {at::kHalf, "F16"},  {at::kDouble, "F64"},
    {at::kLong, "I64"},  {at::kInt, "I32"},       {at::kShort, "I16"}, {at::kChar, "I8"},
    {at::kByte, "U8"},   {at::kBool, "BOOL"}};

inline std::string StoredType(at::ScalarType dtype, const std::string& name) {
  for (const auto& [type, stored] : kStoredTypes) {
    if (type == dtype) return std::string(stored);
  }
  throw UsageError(c10::str("a checkpoint cannot hold ", name, ", which is of ", dtype));
}

inline at::ScalarType LoadedType(std::string_view stored_type, const std::string& name) {
  for (const auto& [type, stored] : kStoredTypes) {
    if (stored == stored_type) return type;
  }
  throw UsageError(c10::str("cannot load ", name, ", which is stored as ", stored_type));
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_STORED_TYPES_H_
