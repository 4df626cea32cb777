#include "storage/checkpoint/manifest.h"

#include <algorithm>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/shard_layout.h"
#include "core/status_macros.h"
#include "storage/checkpoint/layout.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

constexpr size_t kMaxUserStateBytes = size_t{64} << 20;
constexpr size_t kMaxDimensions = 16;
constexpr int64_t kMaxElements = int64_t{1} << 47;
constexpr int64_t kMaxShardHeaderBytes = 100'000'000;
constexpr size_t kMaxModelFiles = 256;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::Status CheckTensor(const CheckpointTensor& tensor) {
  if (tensor.shape.size() > kMaxDimensions) {
    return Invalid(tensor.name, " has more than ", kMaxDimensions, " dimensions");
  }
  int64_t bound = 1;
  for (const int64_t size : tensor.shape) {
    if (size < 0 || size > kMaxElements / bound) {
      return Invalid(tensor.name, " has a negative size, or more than 2^47 elements");
    }
    bound *= std::max<int64_t>(size, 1);
  }
  for (const auto& [slot, dtype] : tensor.slots) {
    if (!IsTag(slot)) return Invalid(tensor.name, " has a slot with the bad name '", slot, "'");
    if (ElementBytes(dtype) == 0) return Invalid(tensor.name, " has the unknown dtype ", dtype);
  }
  return absl::OkStatus();
}

absl::Status AddTensor(const CheckpointTensor& tensor, ManifestIndex& index) {
  ZEROD_RETURN_IF_ERROR(CheckTensor(tensor));
  const auto check_new = [&](const std::string& name) {
    const bool taken = index.tensors.contains(name) || index.aliases.contains(name);
    return taken ? Invalid("the name ", name, " is used twice") : absl::OkStatus();
  };
  ZEROD_RETURN_IF_ERROR(check_new(tensor.name));
  IndexedTensor& indexed = index.tensors[tensor.name];
  indexed.tensor = &tensor;
  for (const auto& [slot, dtype] : tensor.slots) indexed.slots[slot] = {};
  for (const std::string& alias : tensor.aliases) {
    ZEROD_RETURN_IF_ERROR(check_new(alias));
    index.aliases[alias] = tensor.name;
  }
  return absl::OkStatus();
}

absl::Status AddShard(const StoredShard& shard, ManifestIndex& index) {
  if (shard.header_bytes < 8 || shard.header_bytes > kMaxShardHeaderBytes) {
    return Invalid("the file of rank ", shard.rank, " has a header of ", shard.header_bytes,
                   " bytes. The limit is ", kMaxShardHeaderBytes);
  }
  int64_t file_offset = shard.header_bytes;
  for (const StoredPiece& piece : shard.pieces) {
    const auto invalid = [&](const auto&... problem) {
      return Invalid("rank ", shard.rank, " has a piece of ", piece.tensor, " (", piece.slot, ") ",
                     problem...);
    };
    const auto found = index.tensors.find(piece.tensor);
    if (found == index.tensors.end() || !found->second.slots.contains(piece.slot)) {
      return invalid("but the list of tensors has no such slot");
    }
    const CheckpointTensor& tensor = *found->second.tensor;
    if (const std::string& dtype = tensor.slots.at(piece.slot); piece.dtype != dtype) {
      return invalid("in ", piece.dtype, ", but the slot is ", dtype);
    }
    if (piece.first < 0 || piece.count <= 0 || piece.count > tensor.numel() - piece.first) {
      return invalid("with ", piece.count, " elements from ", piece.first,
                     " on, but the tensor has ", tensor.numel());
    }
    if (std::ssize(piece.checksums) != DivideUp(piece.bytes(), kChunkBytes)) {
      return invalid("with the wrong number of checksums");
    }
    found->second.slots[piece.slot].push_back({&shard, &piece, file_offset});
    file_offset += piece.bytes();
  }
  return absl::OkStatus();
}

absl::Status SortAndCheckCover(const CheckpointTensor& tensor, std::string_view slot,
                               std::vector<PieceLocation>& locations) {
  std::ranges::stable_sort(locations, {},
                           [](const PieceLocation& location) { return location.piece->first; });
  int64_t end = 0;
  int previous_rank = 0;
  for (const PieceLocation& location : locations) {
    if (location.piece->first > end) break;
    if (location.piece->first < end) {
      return Invalid("ranks ", previous_rank, " and ", location.shard->rank, " both have element ",
                     location.piece->first, " of ", tensor.name, " (", slot, ")");
    }
    end += location.piece->count;
    previous_rank = location.shard->rank;
  }
  if (end == tensor.numel()) return absl::OkStatus();
  return Invalid("no rank has element ", end, " of ", tensor.name, " (", slot, ")");
}

absl::Status CheckModelFiles(const std::vector<StoredModelFile>& files) {
  if (files.size() > kMaxModelFiles) {
    return Invalid("there are more than ", kMaxModelFiles, " model files");
  }
  int64_t bytes_left = kMaxModelFileBytes;
  for (const StoredModelFile& file : files) {
    ZEROD_RETURN_IF_ERROR(CheckModelFileName(file.name));
    if (file.bytes < 0 || file.bytes > bytes_left) {
      return Invalid("the model files have more than 256 MiB together");
    }
    bytes_left -= file.bytes;
  }
  return absl::OkStatus();
}

}  // namespace

int64_t StoredPiece::bytes() const { return count * ElementBytes(dtype); }

int64_t StoredShard::bytes() const {
  int64_t total = header_bytes;
  for (const StoredPiece& piece : pieces) total += piece.bytes();
  return total;
}

absl::Status CheckModelFileName(std::string_view name) {
  for (const std::string_view part : absl::StrSplit(name, '/')) {
    if (part.empty() || part == "." || part == ".." || absl::StrContains(part, '\0')) {
      return Invalid("the model file '", absl::CHexEscape(name),
                     "' is not a plain path within its folder");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ManifestIndex> IndexManifest(const Manifest& manifest) {
  if (manifest.header.user_state.size() > kMaxUserStateBytes) {
    return Invalid("the user's state has ", manifest.header.user_state.size(),
                   " bytes, above the limit of 64 MiB");
  }
  ZEROD_RETURN_IF_ERROR(CheckModelFiles(manifest.model_files));
  ManifestIndex index;
  for (const CheckpointTensor& tensor : manifest.header.tensors) {
    ZEROD_RETURN_IF_ERROR(AddTensor(tensor, index));
  }
  if (manifest.shards.empty()) return Invalid("no rank has a file");
  std::set<int> ranks;
  for (const StoredShard& shard : manifest.shards) {
    if (!ranks.insert(shard.rank).second) {
      return Invalid("rank ", shard.rank, " is listed twice");
    }
    ZEROD_RETURN_IF_ERROR(AddShard(shard, index));
  }
  for (auto& [name, indexed] : index.tensors) {
    for (auto& [slot, locations] : indexed.slots) {
      ZEROD_RETURN_IF_ERROR(SortAndCheckCover(*indexed.tensor, slot, locations));
    }
  }
  return index;
}

}  // namespace zerod
