// Training rows as token ids, in one mapped file that every worker reads.

#ifndef ZEROD_DATA_TOKEN_CACHE_H_
#define ZEROD_DATA_TOKEN_CACHE_H_

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace zerod {

inline constexpr int32_t kNoTarget = -100;
inline constexpr std::array<int32_t, 1> kOneExample = {0};

// Labels follow Hugging Face: as many as ids, and the model shifts them, so the row's first label
// is never a target.
struct TokenRow {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
  // Where each of the examples that are packed into the row begins, rising from 0. An example
  // attends to itself alone, and counts its positions from 0. The label at each later start is
  // kNoTarget, so that no example predicts the next.
  std::span<const int32_t> starts = kOneExample;
};

class TokenCache {
 public:
  static absl::StatusOr<TokenCache> Open(const std::filesystem::path& file);

  int64_t rows() const;
  // Valid for as long as this cache or a copy of it.
  TokenRow Row(int64_t index) const;
  // The row's labels, after the first, that are not kNoTarget.
  int64_t CountTargets(int64_t index) const;

  int64_t tokens() const;
  int64_t longest_row() const;
  // Equal for equal rows.
  std::string fingerprint() const;
  // What its writer had to say of it. Valid for as long as a row.
  std::string_view note() const;

 private:
  struct Mapping;
  std::shared_ptr<const Mapping> mapping_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKEN_CACHE_H_
