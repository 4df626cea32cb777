#include "storage/checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "storage/checkpoint/layout.h"
#include "storage/checkpoint/manifest.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "storage/objects/object_store.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxOpenFiles = 64;
constexpr size_t kConvertedElements = size_t{1} << 14;

// A file that is missing, too large or not a regular one is damage. Other errors may pass.
absl::Status AsDamage(const absl::Status& status) {
  const bool damage = absl::IsNotFound(status) || absl::IsInvalidArgument(status);
  return damage ? absl::DataLossError(status.message()) : status;
}

absl::Status Mismatch(const fs::path& file, std::string_view what) {
  return absl::DataLossError(
      absl::StrCat(file.string(), " is damaged: the checksum of ", what, " does not match"));
}

}  // namespace

class Checkpoint::Reader {
 public:
  // A verified chunk, kept because the next read often starts in it.
  struct Chunk {
    const StoredPiece* piece = nullptr;
    int64_t start = 0;
    std::string bytes;
  };
  using HeldChunk = std::shared_ptr<const Chunk>;

  struct Slot {
    std::string_view dtype;
    int64_t numel = 0;
    std::span<const PieceLocation> locations;
  };

  Reader(fs::path dir, FileSystem& system, Manifest manifest)
      : dir(std::move(dir)), system(system), manifest(std::move(manifest)) {}

  fs::path PathOf(const StoredShard& shard) const { return dir / ShardFileName(shard.rank); }
  fs::path PathOf(const StoredModelFile& file) const { return dir / kModelFilesDir / file.name; }

  absl::Status Index() {
    absl::StatusOr<ManifestIndex> made = IndexManifest(manifest);
    if (!made.ok()) {
      return absl::DataLossError(
          absl::StrCat((dir / kManifestFile).string(), " is damaged: ", made.status().message()));
    }
    index = *std::move(made);
    return absl::OkStatus();
  }

  absl::Status CheckSizes() {
    std::map<fs::path, FileSystem::Info> listed;  // A store is asked once, and not for each shard.
    if (IsUrl(dir.native())) {
      ZEROD_ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, ListObjects(dir));
      for (const auto& object : objects)
        listed[object.path] = {.is_file = true, .size = object.bytes};
    }
    const auto check = [&](const fs::path& path, int64_t expected) {
      return CheckSize(path, listed.contains(path) ? listed[path] : system.Examine(path), expected);
    };
    for (const StoredShard& shard : manifest.shards)
      ZEROD_RETURN_IF_ERROR(check(PathOf(shard), shard.bytes()));
    for (const StoredModelFile& file : manifest.model_files)
      ZEROD_RETURN_IF_ERROR(check(PathOf(file), file.bytes));
    return absl::OkStatus();
  }

  absl::Status CheckSize(const fs::path& path, const absl::StatusOr<FileSystem::Info>& info,
                         int64_t expected) {
    if (absl::IsNotFound(info.status()) || (info.ok() && !info->is_file)) {
      return absl::DataLossError(absl::StrCat(path.string(), " is missing"));
    }
    ZEROD_RETURN_IF_ERROR(info.status());
    bytes += expected;
    if (info->size == expected) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(path.string(), " is damaged: it has ", info->size,
                                            " bytes, and should have ", expected));
  }

  const IndexedTensor* Find(std::string_view name) const {
    const auto alias = index.aliases.find(name);
    const auto found = index.tensors.find(alias == index.aliases.end() ? name : alias->second);
    return found == index.tensors.end() ? nullptr : &found->second;
  }

  absl::StatusOr<Slot> FindSlot(std::string_view name, std::string_view slot) const {
    const IndexedTensor* found = Find(name);
    if (found == nullptr || !found->slots.contains(slot)) {
      return absl::NotFoundError(
          absl::StrCat(dir.string(), " has no ",
                       found == nullptr ? "tensor" : absl::StrCat(slot, " for"), " ", name));
    }
    return Slot{found->tensor->slots.at(std::string(slot)), found->tensor->numel(),
                found->slots.at(slot)};
  }

  absl::Status CheckRange(std::string_view name, const Slot& slot, int64_t offset,
                          int64_t count) const {
    if (offset >= 0 && offset <= slot.numel - count) return absl::OkStatus();
    return absl::OutOfRangeError(absl::StrCat("cannot read ", count, " elements at ", offset,
                                              " of ", name, ", which has ", slot.numel, " in ",
                                              dir.string()));
  }

  absl::Status ReadShard(const StoredShard& shard, int64_t position, std::span<char> out) {
    if (read_shard) return read_shard(shard.rank, position, out);
    std::shared_ptr<const File> file;
    {
      const absl::MutexLock lock(mutex_);
      if (!files_.contains(&shard)) {
        absl::StatusOr<File> opened = File::Open(PathOf(shard), system);
        if (!opened.ok()) return AsDamage(opened.status());
        if (files_.size() == kMaxOpenFiles) files_.clear();
        files_[&shard] = std::make_shared<File>(*std::move(opened));
      }
      file = files_[&shard];
    }
    return file->ReadAt(position, out);
  }

  // `out` is whole chunks, from byte `start` of the piece on.
  absl::Status ReadChunks(const PieceLocation& location, int64_t start, std::span<char> out) {
    const StoredPiece& piece = *location.piece;
    ZEROD_RETURN_IF_ERROR(ReadShard(*location.shard, location.file_offset + start, out));
    for (int64_t at = start; at < start + std::ssize(out); at += kChunkBytes) {
      if (Checksum(AsBytes(out).substr(at - start, kChunkBytes)) ==
          piece.checksums[at / kChunkBytes])
        continue;
      return Mismatch(PathOf(*location.shard),
                      absl::StrCat(piece.tensor, " (", piece.slot, ") from element ",
                                   piece.first + at / ElementBytes(piece.dtype), " on"));
    }
    return absl::OkStatus();
  }

  // The range is within the slot.
  absl::Status ReadRange(const Slot& slot, int64_t offset, std::span<char> out, HeldChunk& held) {
    const int64_t width = ElementBytes(slot.dtype);
    auto location =
        std::ranges::upper_bound(slot.locations, offset, {}, [](const PieceLocation& candidate) {
          return candidate.piece->first + candidate.piece->count;
        });
    while (!out.empty()) {
      const StoredPiece& piece = *location->piece;
      const int64_t position = (offset - piece.first) * width;
      const int64_t start = position - position % kChunkBytes;
      const int64_t size = std::min(kChunkBytes, piece.bytes() - start);
      int64_t taken = std::min<int64_t>(std::ssize(out), start + size - position);
      if (taken == size) {
        // A request to a store takes long. A file's chunk is best checked while it is in the cache.
        if (IsUrl(dir.native()))
          taken = std::min(std::max(std::ssize(out) / kChunkBytes * kChunkBytes, size),
                           piece.bytes() - start);
        ZEROD_RETURN_IF_ERROR(ReadChunks(*location, start, out.first(taken)));
      } else {
        if (held == nullptr || held->piece != &piece || held->start != start) {
          held = nullptr;
          auto chunk = std::make_shared<Chunk>(Chunk{&piece, start, std::string(size, '\0')});
          ZEROD_RETURN_IF_ERROR(ReadChunks(*location, start, chunk->bytes));
          held = std::move(chunk);
        }
        std::memcpy(out.data(), held->bytes.data() + (position - start), taken);
      }
      out = out.subspan(taken);
      offset += taken / width;
      if (offset == piece.first + piece.count) ++location;
    }
    return absl::OkStatus();
  }

  // Passes the held chunk from one call to the next.
  HeldChunk SwapHeld(HeldChunk chunk) {
    const absl::MutexLock lock(mutex_);
    held_.swap(chunk);
    return chunk;
  }

  absl::StatusOr<std::string> ReadModelFile(const StoredModelFile& file) const {
    absl::StatusOr<std::string> content = ReadFile(PathOf(file), file.bytes, system);
    if (!content.ok()) return AsDamage(content.status());
    if (Checksum(*content) != file.checksum) return Mismatch(PathOf(file), "its content");
    return content;
  }

  const fs::path dir;
  FileSystem& system;
  const Manifest manifest;
  // Constant once Open() returns.
  ShardReader read_shard;
  ManifestIndex index;
  int64_t bytes = 0;

 private:
  absl::Mutex mutex_;
  std::map<const StoredShard*, std::shared_ptr<const File>> files_ ABSL_GUARDED_BY(mutex_);
  HeldChunk held_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& dir, FileSystem& system) {
  const absl::StatusOr<FileSystem::Info> info = system.Examine(dir);
  if (absl::IsNotFound(info.status()) || (info.ok() && !info->is_directory)) {
    return absl::NotFoundError(absl::StrCat("there is no checkpoint folder ", dir.string()));
  }
  absl::StatusOr<Manifest> manifest = ReadManifest(dir, system);
  if (!manifest.ok()) return AsDamage(manifest.status());
  auto reader = std::make_shared<Reader>(dir, system, *std::move(manifest));
  ZEROD_RETURN_IF_ERROR(reader->Index());
  ZEROD_RETURN_IF_ERROR(reader->CheckSizes());
  return Checkpoint(std::move(reader));
}

absl::StatusOr<Checkpoint> Checkpoint::Of(const std::string& name, Manifest manifest,
                                          ShardReader read) {
  auto reader = std::make_shared<Reader>(name, FileSystem::Real(), std::move(manifest));
  reader->read_shard = std::move(read);
  ZEROD_RETURN_IF_ERROR(reader->Index());
  return Checkpoint(std::move(reader));
}

const fs::path& Checkpoint::dir() const { return reader_->dir; }
const CheckpointHeader& Checkpoint::header() const { return reader_->manifest.header; }
const std::string& Checkpoint::zerod_version() const { return reader_->manifest.zerod_version; }
int64_t Checkpoint::sequence() const { return reader_->manifest.sequence; }
int64_t Checkpoint::bytes() const { return reader_->bytes; }

const CheckpointTensor* Checkpoint::Find(std::string_view name) const {
  const IndexedTensor* found = reader_->Find(name);
  return found == nullptr ? nullptr : found->tensor;
}

absl::Status Checkpoint::Read(std::string_view name, std::string_view slot, int64_t offset,
                              std::span<char> out) const {
  ZEROD_ASSIGN_OR_RETURN(const Reader::Slot found, reader_->FindSlot(name, slot));
  const int64_t width = ElementBytes(found.dtype);
  if (out.size() % width != 0) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", out.size(), " bytes of ", name,
                                                   " (", slot, "), which is ", found.dtype));
  }
  ZEROD_RETURN_IF_ERROR(reader_->CheckRange(name, found, offset, std::ssize(out) / width));
  Reader::HeldChunk held = reader_->SwapHeld(nullptr);
  ZEROD_RETURN_IF_ERROR(reader_->ReadRange(found, offset, out, held));
  reader_->SwapHeld(std::move(held));
  return absl::OkStatus();
}

absl::Status Checkpoint::ReadFloats(std::string_view name, std::string_view slot, int64_t offset,
                                    std::span<float> out) const {
  ZEROD_ASSIGN_OR_RETURN(const Reader::Slot found, reader_->FindSlot(name, slot));
  if (found.dtype == "F32") return Read(name, slot, offset, AsWritableBytes(out));
  if (!IsFloatDtype(found.dtype)) {
    return absl::InvalidArgumentError(absl::StrCat(name, " (", slot, ") is ", found.dtype, " in ",
                                                   dir().string(), ", not a floating-point type"));
  }
  ZEROD_RETURN_IF_ERROR(reader_->CheckRange(name, found, offset, std::ssize(out)));
  Reader::HeldChunk held = reader_->SwapHeld(nullptr);
  for (std::string stored; !out.empty();) {
    const std::span<float> part = out.first(std::min(out.size(), kConvertedElements));
    stored.resize(part.size() * ElementBytes(found.dtype));
    ZEROD_RETURN_IF_ERROR(reader_->ReadRange(found, offset, stored, held));
    DecodeFloats(found.dtype, stored.data(), part);
    offset += std::ssize(part);
    out = out.subspan(part.size());
  }
  reader_->SwapHeld(std::move(held));
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, std::string>> Checkpoint::ReadModelFiles() const {
  std::map<std::string, std::string> files;
  for (const StoredModelFile& file : reader_->manifest.model_files) {
    ZEROD_ASSIGN_OR_RETURN(files[file.name], reader_->ReadModelFile(file));
  }
  return files;
}

absl::Status Checkpoint::Verify(int part, int parts) const {
  if (part < 0 || part >= parts) {
    return absl::InvalidArgumentError(absl::StrCat("there is no part ", part, " of ", parts));
  }
  // With all files laid end to end, what has one checksum belongs to the part in which it begins.
  const int64_t share = bytes() / parts + 1;
  int64_t position = 0;
  const auto next_is_mine = [&](int64_t size) {
    return std::exchange(position, position + size) / share == part;
  };
  std::string buffer;
  for (const StoredShard& shard : reader_->manifest.shards) {
    if (next_is_mine(shard.header_bytes)) {
      buffer.resize(shard.header_bytes);
      ZEROD_RETURN_IF_ERROR(reader_->ReadShard(shard, 0, buffer));
      if (Checksum(buffer) != shard.header_checksum) {
        return Mismatch(reader_->PathOf(shard), "its header");
      }
    }
    int64_t file_offset = shard.header_bytes;
    for (const StoredPiece& piece : shard.pieces) {
      for (int64_t start = 0; start < piece.bytes(); start += kChunkBytes) {
        const int64_t size = std::min(kChunkBytes, piece.bytes() - start);
        if (!next_is_mine(size)) continue;
        buffer.resize(size);
        ZEROD_RETURN_IF_ERROR(reader_->ReadChunks({&shard, &piece, file_offset}, start, buffer));
      }
      file_offset += piece.bytes();
    }
  }
  for (const StoredModelFile& file : reader_->manifest.model_files) {
    if (next_is_mine(file.bytes)) ZEROD_RETURN_IF_ERROR(reader_->ReadModelFile(file).status());
  }
  return absl::OkStatus();
}

}  // namespace zerod
