// Training rows as token ids, in one mapped file that every worker reads.

#ifndef ZEROD_WORKER_DATA_TOKEN_CACHE_H_
#define ZEROD_WORKER_DATA_TOKEN_CACHE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace zerod {

inline constexpr int32_t kNoTarget = -100;

// Labels follow Hugging Face: as many as ids, and the model shifts them.
struct TokenRow {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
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

 private:
  struct Mapping;
  std::shared_ptr<const Mapping> mapping_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_TOKEN_CACHE_H_
