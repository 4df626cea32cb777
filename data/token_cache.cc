// The file, all little-endian:
//   a Header
//   for each row, as int32: its ids; its labels, unless they equal its ids; its starts, if several
//   zeros up to a multiple of 8 bytes
//   a note
//   zeros up to a multiple of 8 bytes
//   an Entry for each row
//   a Footer
//
// Version 1 has no starts, and after the rows only each Entry's `length`.

#include "data/token_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "data/token_cache_writer.h"

namespace zerod {
namespace {

constexpr std::array<char, 8> kMagic = {'z', 'e', 'r', 'o', 'd', 't', 'o', 'k'};
constexpr int64_t kVersion = 2;
constexpr int64_t kBufferBytes = int64_t{1} << 20;

struct Header {
  std::array<char, 8> magic = kMagic;
  int64_t version = kVersion;
  int64_t rows = 0;
  // The hash of the rows, and then of each Entry's `length`, and its `examples` if several.
  std::array<char, 32> fingerprint{};
};
static_assert(sizeof(Header) == 56 && std::endian::native == std::endian::little);

struct Entry {
  int64_t offset = 0;  // In words, from the first row.
  int32_t length = 0;  // Negated if the row has labels of its own.
  int32_t examples = 1;

  int64_t tokens() const { return std::abs(int64_t{length}); }
  int64_t words() const { return tokens() * (length < 0 ? 2 : 1) + (examples > 1 ? examples : 0); }
};
static_assert(sizeof(Entry) == 16);  // So File::ReadPieces() splits none.

struct Footer {
  uint64_t note_bytes = 0;
  std::array<char, 8> magic = kMagic;
};

size_t Padded(size_t bytes) { return (bytes + 7) / 8 * 8; }

template <typename T>
std::span<const T> ViewAs(std::string_view bytes) {
  return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// Removes the last `bytes` of `text`, and returns them.
std::string_view TakeEnd(std::string_view& text, size_t bytes) {
  const std::string_view end = text.substr(text.size() - bytes);
  text.remove_suffix(bytes);
  return end;
}

void HashEntries(std::span<const Entry> entries, Hasher& hasher) {
  for (const Entry& entry : entries) {
    hasher.Add(AsBytes(std::span(&entry.length, 1)));
    if (entry.examples > 1) hasher.Add(AsBytes(std::span(&entry.examples, 1)));
  }
}

absl::StatusOr<bool> HasItsFingerprint(const std::filesystem::path& path) {
  ZEROD_RETURN_IF_ERROR(TokenCache::Open(path).status());
  ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(path));
  Header header;
  ZEROD_RETURN_IF_ERROR(file.ReadAt(0, AsWritableBytes(std::span(&header, 1))));
  if (header.version != kVersion || header.rows == 0) return false;
  const int64_t index_end = file.size() - int64_t{sizeof(Footer)};
  Entry last;
  ZEROD_RETURN_IF_ERROR(
      file.ReadAt(index_end - int64_t{sizeof(Entry)}, AsWritableBytes(std::span(&last, 1))));
  const int64_t rows_end = int64_t{sizeof(Header)} + (last.offset + last.words()) * 4;
  Hasher hasher;
  ZEROD_RETURN_IF_ERROR(file.ReadPieces(sizeof(Header), rows_end, [&](std::string_view piece) {
    hasher.Add(piece);
    return absl::OkStatus();
  }));
  ZEROD_RETURN_IF_ERROR(file.ReadPieces(index_end - header.rows * int64_t{sizeof(Entry)}, index_end,
                                        [&](std::string_view piece) {
                                          HashEntries(ViewAs<Entry>(piece), hasher);
                                          return absl::OkStatus();
                                        }));
  return std::ranges::equal(hasher.Hex(), header.fingerprint);
}

}  // namespace

struct TokenCache::Mapping {
  Mapping(void* address, size_t bytes) : address(address), bytes(bytes) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(address, bytes); }

  // Returns false unless the parts fill the file exactly.
  bool FindParts(const Header& header) {
    std::string_view body(static_cast<const char*>(address), bytes);
    body.remove_prefix(sizeof(Header));
    if (!(header.version == 1 ? TakeLengths(body, header.rows) : TakeIndex(body, header.rows))) {
      return false;
    }
    data = ViewAs<int32_t>(body);
    int64_t words = 0;
    for (const Entry& entry : index) {
      if (entry.offset != words || entry.examples < 1 || entry.examples > entry.tokens()) {
        return false;
      }
      words += entry.words();
      tokens += entry.tokens();
      longest_row = std::max(longest_row, entry.tokens());
    }
    const size_t used = words * sizeof(int32_t);
    return body.size() == (header.version == 1 ? used : Padded(used));
  }

  bool TakeLengths(std::string_view& body, size_t rows) {
    if (body.size() % sizeof(int32_t) != 0 || rows > body.size() / sizeof(int32_t)) return false;
    int64_t offset = 0;
    for (const int32_t length : ViewAs<int32_t>(TakeEnd(body, rows * sizeof(int32_t)))) {
      index_of_version_1.push_back({.offset = offset, .length = length});
      offset += index_of_version_1.back().words();
    }
    index = index_of_version_1;
    return true;
  }

  bool TakeIndex(std::string_view& body, size_t rows) {
    if (body.size() % 8 != 0 || body.size() < sizeof(Footer)) return false;
    const Footer footer = ViewAs<Footer>(TakeEnd(body, sizeof(Footer)))[0];
    if (footer.magic != kMagic || rows > body.size() / sizeof(Entry)) return false;
    index = ViewAs<Entry>(TakeEnd(body, rows * sizeof(Entry)));
    if (footer.note_bytes > body.size()) return false;
    note = TakeEnd(body, Padded(footer.note_bytes)).substr(0, footer.note_bytes);
    return true;
  }

  void* address;
  size_t bytes;
  std::span<const int32_t> data;
  std::span<const Entry> index;
  std::vector<Entry> index_of_version_1;
  std::string_view note;
  int64_t tokens = 0;
  int64_t longest_row = 0;
  std::string fingerprint;
};

absl::StatusOr<TokenCache> TokenCache::Open(const std::filesystem::path& file) {
  ZEROD_ASSIGN_OR_RETURN(const File opened, File::Open(file));
  absl::Status damaged = absl::DataLossError(
      absl::StrCat(file.string(), " is not a whole token cache. Delete it to have it made again"));
  Header header;
  if (std::cmp_less(opened.size(), sizeof(header))) return damaged;
  ZEROD_RETURN_IF_ERROR(opened.ReadAt(0, AsWritableBytes(std::span(&header, 1))));
  if (header.magic != kMagic || header.version < 1) return damaged;
  if (header.version > kVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat(file.string(), " is a token cache of version ", header.version,
                     ", and this zerod reads up to version ", kVersion, ". Use a newer zerod"));
  }

  void* address = mmap(nullptr, opened.size(), PROT_READ, MAP_SHARED, opened.descriptor(), 0);
  if (address == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map " + file.string());
  auto mapping = std::make_shared<Mapping>(address, opened.size());
  if (!mapping->FindParts(header)) return damaged;
  mapping->fingerprint.assign(header.fingerprint.data(), header.fingerprint.size());
  TokenCache cache;
  cache.mapping_ = std::move(mapping);
  return cache;
}

int64_t TokenCache::rows() const { return std::ssize(mapping_->index); }

TokenRow TokenCache::Row(int64_t index) const {
  if (index < 0 || index >= rows()) throw std::out_of_range("no such row in the token cache");
  const Entry& entry = mapping_->index[index];
  const std::span<const int32_t> words = mapping_->data.subspan(entry.offset, entry.words());
  TokenRow row{.ids = words.first(entry.tokens()),
               .labels = words.subspan(entry.length < 0 ? entry.tokens() : 0, entry.tokens())};
  if (entry.examples > 1) row.starts = words.last(entry.examples);
  return row;
}

int64_t TokenCache::CountTargets(int64_t index) const {
  return std::ranges::count_if(Row(index).labels.subspan(1),
                               [](int32_t id) { return id != kNoTarget; });
}

int64_t TokenCache::tokens() const { return mapping_->tokens; }

int64_t TokenCache::longest_row() const { return mapping_->longest_row; }

std::string TokenCache::fingerprint() const { return mapping_->fingerprint; }

std::string_view TokenCache::note() const { return mapping_->note; }

absl::StatusOr<TokenCacheWriter> TokenCacheWriter::Create(const std::filesystem::path& file) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(file));
  ZEROD_ASSIGN_OR_RETURN(File index, File::Create(staged.path()));
  ZEROD_RETURN_IF_ERROR(RemoveAll(staged.path()));
  ZEROD_ASSIGN_OR_RETURN(File created, File::Create(staged.path()));
  ZEROD_RETURN_IF_ERROR(created.Append(std::string(sizeof(Header), '\0')));
  return TokenCacheWriter(std::move(staged), std::move(created), std::move(index));
}

absl::Status TokenCacheWriter::Add(TokenRow row) {
  const bool own_labels = !std::ranges::equal(row.ids, row.labels);
  const auto length = static_cast<int32_t>(row.ids.size());
  const Entry entry{.offset = words_,
                    .length = own_labels ? -length : length,
                    .examples = static_cast<int32_t>(row.starts.size())};
  buffer_ += AsBytes(row.ids);
  if (own_labels) buffer_ += AsBytes(row.labels);
  if (entry.examples > 1) buffer_ += AsBytes(row.starts);
  index_buffer_ += AsBytes(std::span(&entry, 1));
  words_ += entry.words();
  rows_ += 1;
  return std::ssize(buffer_) >= kBufferBytes ? Flush() : absl::OkStatus();
}

absl::Status TokenCacheWriter::Flush() {
  hasher_.Add(buffer_);
  ZEROD_RETURN_IF_ERROR(file_.Append(buffer_));
  ZEROD_RETURN_IF_ERROR(index_.Append(index_buffer_));
  buffer_.clear();
  index_buffer_.clear();
  return absl::OkStatus();
}

absl::Status TokenCacheWriter::AppendIndex() {
  return index_.ReadPieces(0, index_.size(), [this](std::string_view piece) {
    HashEntries(ViewAs<Entry>(piece), hasher_);
    return file_.Append(piece);
  });
}

absl::Status TokenCacheWriter::Finish(std::string_view note) {
  ZEROD_RETURN_IF_ERROR(Flush());
  std::string padded(Padded(file_.size()) - file_.size(), '\0');
  padded.append(note).append(Padded(note.size()) - note.size(), '\0');
  ZEROD_RETURN_IF_ERROR(file_.Append(padded));
  ZEROD_RETURN_IF_ERROR(AppendIndex());
  const Footer footer{.note_bytes = note.size()};
  ZEROD_RETURN_IF_ERROR(file_.Append(AsBytes(std::span(&footer, 1))));

  Header header{.rows = rows_};
  hasher_.Hex().copy(header.fingerprint.data(), header.fingerprint.size());
  ZEROD_RETURN_IF_ERROR(file_.WriteAt(0, AsBytes(std::span(&header, 1))));
  ZEROD_RETURN_IF_ERROR(file_.Sync());
  return staged_.Publish();
}

bool IsIntact(const std::filesystem::path& file) { return HasItsFingerprint(file).value_or(false); }

}  // namespace zerod
