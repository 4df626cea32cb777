// Writes the file that TokenCache reads, in constant memory.

#ifndef ZEROD_DATA_TOKEN_CACHE_WRITER_H_
#define ZEROD_DATA_TOKEN_CACHE_WRITER_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "data/token_cache.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {

class TokenCacheWriter {
 public:
  static absl::StatusOr<TokenCacheWriter> Create(const std::filesystem::path& file);

  // `row` is not empty.
  absl::Status Add(TokenRow row);
  // Only now does the file appear. `note` is no part of the fingerprint.
  absl::Status Finish(std::string_view note = "");

 private:
  TokenCacheWriter(StagedPath staged, File file, File index)
      : staged_(std::move(staged)), file_(std::move(file)), index_(std::move(index)) {}

  absl::Status Flush();
  absl::Status AppendIndex();

  StagedPath staged_;
  File file_;
  File index_;  // Has no name, and ends up at the end of `file_`.
  Hasher hasher_;
  std::string buffer_;
  std::string index_buffer_;
  int64_t words_ = 0;
  int64_t rows_ = 0;
};

// Whether the rows in a file that this version wrote still have their fingerprint. It reads them
// all, in constant memory.
bool IsIntact(const std::filesystem::path& file);

}  // namespace zerod

#endif  // ZEROD_DATA_TOKEN_CACHE_WRITER_H_
