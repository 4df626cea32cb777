#ifndef ZEROD_WORKER_DATA_TOKEN_CACHE_WRITER_H_
#define ZEROD_WORKER_DATA_TOKEN_CACHE_WRITER_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "worker/data/token_cache.h"

namespace zerod {

// Writes the file that TokenCache reads. It holds 4 bytes a row in memory.
class TokenCacheWriter {
 public:
  static absl::StatusOr<TokenCacheWriter> Create(const std::filesystem::path& file);

  // `row` is not empty.
  absl::Status Add(TokenRow row);
  // Only now does the file appear.
  absl::Status Finish();

  int64_t rows() const { return std::ssize(lengths_); }
  int64_t targets() const { return targets_; }

 private:
  TokenCacheWriter(StagedPath staged, File file)
      : staged_(std::move(staged)), file_(std::move(file)) {}

  absl::Status Flush();

  StagedPath staged_;
  File file_;
  Hasher hasher_;
  std::string buffer_;
  std::vector<int32_t> lengths_;
  int64_t targets_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_TOKEN_CACHE_WRITER_H_
