#ifndef ZEROD_WORKER_DATA_TEXT_READER_H_
#define ZEROD_WORKER_DATA_TEXT_READER_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "storage/files.h"

namespace zerod {

// Reads a file in UTF-8, UTF-16 or UTF-32 as pieces of valid UTF-8, with no byte order mark and
// with "\n" for every kind of line end.
class TextReader {
 public:
  static absl::StatusOr<TextReader> Open(const std::filesystem::path& path);

  // Such as "a gzip archive" if the file does not begin like text; otherwise empty.
  std::string_view binary_kind() const { return binary_kind_; }
  const std::filesystem::path& path() const { return file_.path(); }
  bool done() const { return offset_ == file_.size(); }

  // Appends about 1 MiB to `text`. Bytes that do not decode are InvalidArgument, with their line.
  absl::Status ReadMore(std::string& text);

 private:
  explicit TextReader(File file) : file_(std::move(file)) {}

  void DetectEncoding(std::string_view start);
  // Returns how many of `bytes` it decoded.
  size_t DecodeWide(std::string_view bytes, std::string& out) const;
  void AppendWithUnixLineEnds(std::string_view piece, std::string& text);

  File file_;
  std::string_view binary_kind_;
  size_t unit_bytes_ = 1;
  bool big_endian_ = false;
  int64_t offset_ = 0;
  int64_t line_ = 1;
  bool after_carriage_return_ = false;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_TEXT_READER_H_
