// A file's bytes, unpacked if it begins like gzip or zstd.

#ifndef ZEROD_DATA_READERS_BYTE_STREAM_H_
#define ZEROD_DATA_READERS_BYTE_STREAM_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "storage/files.h"

namespace zerod {

class ByteStream {
 public:
  class Decompressor;

  static absl::StatusOr<ByteStream> Open(const std::filesystem::path& path);
  ByteStream(ByteStream&&) noexcept;
  ByteStream& operator=(ByteStream&&) noexcept;
  ~ByteStream();

  // Appends `count` bytes, or fewer only at the end. A damaged or truncated archive is
  // InvalidArgument.
  absl::Status Read(size_t count, std::string& out);

  const std::filesystem::path& path() const { return file_.path(); }
  bool compressed() const { return decompressor_ != nullptr; }
  // How many of the file's own bytes it has used.
  int64_t position() const { return offset_ - std::ssize(input_) + static_cast<int64_t>(used_); }

 private:
  ByteStream(File file, std::unique_ptr<Decompressor> decompressor);

  absl::Status ReadStored(size_t count, std::string& out);

  File file_;
  std::unique_ptr<Decompressor> decompressor_;
  int64_t offset_ = 0;
  std::string input_;  // Of the decompressor, which has had `used_` bytes of it.
  size_t used_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_DATA_READERS_BYTE_STREAM_H_
