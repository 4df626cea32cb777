// A file of data as text, whatever its encoding.

#ifndef ZEROD_DATA_READERS_TEXT_READER_H_
#define ZEROD_DATA_READERS_TEXT_READER_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "core/text_encoding.h"
#include "data/readers/byte_stream.h"

namespace zerod {

inline constexpr std::string_view kParquetKind = "a Parquet file";
inline constexpr std::string_view kArrowKind = "an Arrow file";

// Reads a file in UTF-8, UTF-16 or UTF-32, perhaps compressed, as valid UTF-8 with no byte order
// mark and with "\n" for every kind of line end. It holds a window of the text, which ReadMore()
// extends and Skip() shortens.
class TextReader {
 public:
  // The window begins as the file's first piece, unless the file is binary.
  static absl::StatusOr<TextReader> Open(const std::filesystem::path& path);

  // Such as "a zip archive" if the file does not begin like text; otherwise empty.
  std::string_view binary_kind() const { return binary_kind_; }
  const std::filesystem::path& path() const { return stream_.path(); }
  int64_t position() const { return stream_.position(); }

  // Valid until ReadMore().
  std::string_view window() const { return std::string_view(text_).substr(skipped_); }
  // The line on which the window begins.
  int64_t line() const { return line_; }
  // Whether the window reaches the end of the file.
  bool done() const { return ended_ && bytes_.empty(); }

  // Bytes that do not decode are InvalidArgument, with their line.
  absl::Status ReadMore();
  void Skip(size_t bytes);

 private:
  explicit TextReader(ByteStream stream) : stream_(std::move(stream)) {}

  absl::Status FillBytes();
  void DetectEncoding(std::string_view start);
  void AppendWithUnixLineEnds(std::string_view piece);

  ByteStream stream_;
  std::string_view binary_kind_;
  std::string_view encoding_ = kUtf8;
  std::string bytes_;  // Not yet decoded.
  size_t offset_ = 0;  // Of `bytes_` in the unpacked file.
  bool ended_ = false;
  bool after_carriage_return_ = false;
  std::string text_;
  size_t skipped_ = 0;
  int64_t line_ = 1;
};

}  // namespace zerod

#endif  // ZEROD_DATA_READERS_TEXT_READER_H_
