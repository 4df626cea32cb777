// The file, all little-endian:
//   a Header
//   for each row, its ids as int32, and then its labels unless they equal its ids
//   for each row, its length as int32, negated if it has labels of its own

#include "worker/data/token_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "worker/data/token_cache_writer.h"

namespace zerod {
namespace {

constexpr std::array<char, 8> kMagic = {'z', 'e', 'r', 'o', 'd', 't', 'o', 'k'};
constexpr int64_t kVersion = 1;
constexpr size_t kBufferBytes = size_t{1} << 20;

struct Header {
  std::array<char, 8> magic = kMagic;
  int64_t version = kVersion;
  int64_t rows = 0;
  std::array<char, 32> fingerprint{};  // The hash of all that follows the header.
};
static_assert(sizeof(Header) == 56 && std::endian::native == std::endian::little);

int64_t CountRowTargets(TokenRow row) {
  return std::ranges::count_if(row.labels.subspan(1), [](int32_t id) { return id != kNoTarget; });
}

}  // namespace

struct TokenCache::Mapping {
  Mapping(void* address, size_t bytes) : address(address), bytes(bytes) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(address, bytes); }

  // Returns false unless the rows fill the file exactly.
  bool IndexRows(int64_t rows) {
    const std::span<const int32_t> words =
        std::span(static_cast<const int32_t*>(address), bytes / 4).subspan(sizeof(Header) / 4);
    if (bytes % 4 != 0 || rows < 0 || rows > std::ssize(words)) return false;
    lengths = words.last(rows);
    data = words.first(words.size() - rows);
    starts.reserve(rows);
    int64_t start = 0;
    for (const int64_t length : lengths) {
      if (length == 0 || start > std::ssize(data)) return false;
      starts.push_back(start);
      start += length < 0 ? -2 * length : length;
      tokens += std::abs(length);
      longest_row = std::max(longest_row, std::abs(length));
    }
    return start == std::ssize(data);
  }

  void* address;
  size_t bytes;
  std::span<const int32_t> data;
  std::span<const int32_t> lengths;
  std::vector<int64_t> starts;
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
  if (!mapping->IndexRows(header.rows)) return damaged;
  mapping->fingerprint.assign(header.fingerprint.data(), header.fingerprint.size());
  TokenCache cache;
  cache.mapping_ = std::move(mapping);
  return cache;
}

int64_t TokenCache::rows() const { return std::ssize(mapping_->starts); }

TokenRow TokenCache::Row(int64_t index) const {
  const int64_t start = mapping_->starts.at(index);
  const int64_t length = mapping_->lengths[index];
  const std::span<const int32_t> ids = mapping_->data.subspan(start, std::abs(length));
  return {ids, length < 0 ? mapping_->data.subspan(start + ids.size(), ids.size()) : ids};
}

int64_t TokenCache::CountTargets(int64_t index) const { return CountRowTargets(Row(index)); }

int64_t TokenCache::tokens() const { return mapping_->tokens; }

int64_t TokenCache::longest_row() const { return mapping_->longest_row; }

std::string TokenCache::fingerprint() const { return mapping_->fingerprint; }

absl::StatusOr<TokenCacheWriter> TokenCacheWriter::Create(const std::filesystem::path& file) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(file));
  ZEROD_ASSIGN_OR_RETURN(File created, File::Create(staged.path()));
  ZEROD_RETURN_IF_ERROR(created.Append(std::string(sizeof(Header), '\0')));
  return TokenCacheWriter(std::move(staged), std::move(created));
}

absl::Status TokenCacheWriter::Add(TokenRow row) {
  const bool own_labels = !std::ranges::equal(row.ids, row.labels);
  buffer_ += AsBytes(row.ids);
  if (own_labels) buffer_ += AsBytes(row.labels);
  lengths_.push_back(own_labels ? -std::ssize(row.ids) : std::ssize(row.ids));
  targets_ += CountRowTargets(row);
  return buffer_.size() >= kBufferBytes ? Flush() : absl::OkStatus();
}

absl::Status TokenCacheWriter::Flush() {
  hasher_.Add(buffer_);
  ZEROD_RETURN_IF_ERROR(file_.Append(buffer_));
  buffer_.clear();
  return absl::OkStatus();
}

absl::Status TokenCacheWriter::Finish() {
  buffer_ += AsBytes(std::span(lengths_));
  ZEROD_RETURN_IF_ERROR(Flush());
  Header header{.rows = rows()};
  hasher_.Hex().copy(header.fingerprint.data(), header.fingerprint.size());
  ZEROD_RETURN_IF_ERROR(file_.WriteAt(0, AsBytes(std::span(&header, 1))));
  ZEROD_RETURN_IF_ERROR(file_.Sync());
  return staged_.Publish();
}

}  // namespace zerod
