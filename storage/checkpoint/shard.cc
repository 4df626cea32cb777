#include "storage/checkpoint/shard.h"

#include <algorithm>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

// Leaves out empty pieces, and puts wider types first, which aligns each for those who map the
// file.
absl::StatusOr<std::vector<const ShardPiece*>> InFileOrder(std::span<const ShardPiece> pieces) {
  std::vector<const ShardPiece*> ordered;
  for (const ShardPiece& piece : pieces) {
    if (!IsUtf8(piece.name + " " + piece.slot)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the name ", absl::CHexEscape(piece.name + " " + piece.slot), " is not UTF-8"));
    }
    const int64_t width = ElementBytes(piece.dtype);
    if (width == 0 || piece.size() % width != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(piece.name, " (", piece.slot, ") has ", piece.size(),
                       " bytes, which are not elements of a type ", piece.dtype));
    }
    if (piece.size() > 0) ordered.push_back(&piece);
  }
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const ShardPiece* piece) { return ElementBytes(piece->dtype); });
  return ordered;
}

}  // namespace

absl::StatusOr<StoredShard> WriteShardBytes(
    int rank, std::span<const ShardPiece> pieces,
    absl::FunctionRef<absl::Status(std::string_view)> append) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<const ShardPiece*> ordered, InFileOrder(pieces));
  StoredShard shard{rank};
  std::vector<StoredTensor> entries;
  for (const ShardPiece* piece : ordered) {
    const int64_t count = piece->size() / ElementBytes(piece->dtype);
    shard.pieces.push_back({piece->name, piece->slot, piece->dtype, piece->offset, count});
    entries.push_back(
        {absl::StrCat(piece->name, ":", piece->slot, ":", piece->offset), piece->dtype, {count}});
  }
  const std::string header = EncodeSafetensorsHeader(entries);
  shard.header_bytes = std::ssize(header);
  shard.header_checksum = Checksum(header);

  ZEROD_RETURN_IF_ERROR(append(header));
  std::string buffer;
  for (size_t i = 0; i < ordered.size(); ++i) {
    const ShardPiece& piece = *ordered[i];
    for (int64_t start = 0; start < piece.size(); start += kChunkBytes) {
      const int64_t size = std::min<int64_t>(kChunkBytes, piece.size() - start);
      if (piece.read) {
        buffer.resize(size);
        ZEROD_RETURN_IF_ERROR(piece.read(start, buffer));
      }
      const std::string_view chunk = piece.read ? buffer : AsBytes(piece.bytes).substr(start, size);
      shard.pieces[i].checksums.push_back(Checksum(chunk));  // Brings it into the cache.
      ZEROD_RETURN_IF_ERROR(append(chunk));
    }
  }
  return shard;
}

}  // namespace zerod
