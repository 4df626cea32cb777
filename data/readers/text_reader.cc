#include "data/readers/text_reader.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/tokenizer/unicode.h"

namespace zerod {
namespace {

using std::string_view_literals::operator""sv;

constexpr size_t kSniffBytes = 8192;
constexpr size_t kPieceBytes = size_t{32} << 10;

std::string_view KindBySignature(std::string_view start) {
  static constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\x1f\x8b", "a gzip archive"},   {"\x28\xb5\x2f\xfd", "a zstd archive"},
      {"\xfd\x37zXZ", "an xz archive"}, {"BZh91AY&SY", "a bzip2 archive"},
      {"PK\3\4", "a zip archive"},      {"PAR1\x15", kParquetKind},
      {"ARROW1\0"sv, kArrowKind},       {"\xff\xff\xff\xff", kArrowKind},
      {"%PDF-", "a PDF document"},      {"\x89PNG", "a picture"},
      {"\xff\xd8\xff", "a picture"}};
  for (const auto& [signature, kind] : kSignatures) {
    if (start.starts_with(signature)) return kind;
  }
  return "";
}

// Whether `start` is UTF-16 that is mostly ASCII and has no control codes. Arrays of 16-bit token
// ids have zeros in the same places, but do not pass.
bool LooksLikeUtf16(std::string_view start, bool big_endian) {
  size_t ascii = 0;
  for (size_t i = 0; i + 1 < start.size(); i += 2) {
    if (start[big_endian ? i : i + 1] != '\0') continue;
    const auto low = static_cast<uint8_t>(start[big_endian ? i + 1 : i]);
    if (low < ' ' && (low < '\t' || low > '\r')) return false;
    ascii += low < 0x7f ? 1 : 0;
  }
  return start.size() % 2 == 0 && ascii > start.size() / 4;
}

}  // namespace

absl::StatusOr<TextReader> TextReader::Open(const std::filesystem::path& path) {
  ZEROD_ASSIGN_OR_RETURN(ByteStream stream, ByteStream::Open(path));
  TextReader reader(std::move(stream));
  ZEROD_RETURN_IF_ERROR(reader.FillBytes());
  const std::string_view start = std::string_view(reader.bytes_).substr(0, kSniffBytes);
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(path, start));
  reader.DetectEncoding(start);
  if (reader.binary_kind_ == kParquetKind && reader.stream_.compressed()) {
    reader.binary_kind_ = "a Parquet file inside an archive";
  } else if (reader.binary_kind_ == kArrowKind && reader.stream_.compressed()) {
    reader.binary_kind_ = "an Arrow file inside an archive";
  }
  reader.bytes_.erase(0, reader.offset_);
  if (reader.binary_kind_.empty()) ZEROD_RETURN_IF_ERROR(reader.ReadMore());
  return reader;
}

absl::Status TextReader::FillBytes() {
  if (ended_) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(stream_.Read(kPieceBytes - bytes_.size(), bytes_));
  ended_ = bytes_.size() < kPieceBytes;
  return absl::OkStatus();
}

void TextReader::DetectEncoding(std::string_view start) {
  const size_t size = start.size();
  if (const std::string_view marked = ConsumeByteOrderMark(start); !marked.empty()) {
    encoding_ = marked;
    offset_ = size - start.size();
    return;
  }
  binary_kind_ = KindBySignature(start);
  if (!binary_kind_.empty() || !absl::StrContains(start, '\0')) return;
  if (const bool big_endian = LooksLikeUtf16(start, true);
      big_endian || LooksLikeUtf16(start, false)) {
    encoding_ = big_endian ? "UTF-16BE" : "UTF-16LE";
  } else {
    binary_kind_ = "a binary file (it has NUL bytes)";
  }
}

absl::Status TextReader::ReadMore() {
  text_.erase(0, std::exchange(skipped_, 0));
  ZEROD_RETURN_IF_ERROR(FillBytes());
  std::string decoded;
  const bool is_utf8 = encoding_ == kUtf8;
  const size_t used = is_utf8 ? ValidUtf8Length(bytes_) : AppendDecoded(bytes_, encoding_, decoded);
  // A character that the piece cuts in two begins the next piece, and so does a wrong byte.
  if (used == 0 && !bytes_.empty()) {
    return BadData(path().string(), ":", line_ + std::ranges::count(text_, '\n'), ": byte ",
                   offset_, " of the file is not valid ", encoding_, ". Save the file as UTF-8",
                   is_utf8 ? ", for example with `iconv -f WINDOWS-1252 -t UTF-8`" : "");
  }
  AppendWithUnixLineEnds(is_utf8 ? std::string_view(bytes_).substr(0, used)
                                 : std::string_view(decoded));
  bytes_.erase(0, used);
  offset_ += used;
  return absl::OkStatus();
}

void TextReader::Skip(size_t bytes) {
  const std::string_view gone = window().substr(0, bytes);
  for (size_t at = gone.find('\n'); at != std::string_view::npos; at = gone.find('\n', at + 1)) {
    ++line_;
  }
  skipped_ += gone.size();
}

void TextReader::AppendWithUnixLineEnds(std::string_view piece) {
  while (!piece.empty()) {
    if (std::exchange(after_carriage_return_, false) && piece[0] == '\n') piece.remove_prefix(1);
    const size_t end = piece.find('\r');
    text_ += piece.substr(0, end);
    if (end == std::string_view::npos) return;
    text_ += '\n';
    after_carriage_return_ = true;
    piece.remove_prefix(end + 1);
  }
}

}  // namespace zerod
