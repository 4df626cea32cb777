// A checkpoint's manifest in memory, and its rules. docs/checkpoints.md gives the stored form.

#ifndef ZEROD_STORAGE_CHECKPOINT_MANIFEST_H_
#define ZEROD_STORAGE_CHECKPOINT_MANIFEST_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "storage/checkpoint/header.h"
#include "storage/file_system.h"

namespace zerod {

inline constexpr int kCheckpointFormat = 1;
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;
inline constexpr int64_t kMaxManifestBytes = int64_t{256} << 20;
inline constexpr int64_t kMaxModelFileBytes = int64_t{256} << 20;

struct StoredPiece {
  std::string tensor;
  std::string slot;
  std::string dtype;
  int64_t first = 0;  // In elements, like `count`.
  int64_t count = 0;
  std::vector<uint64_t> checksums;  // Of each chunk, counted from the piece's start.

  int64_t bytes() const;
};

// A safetensors header, and then the pieces in order.
struct StoredShard {
  int rank = 0;
  int64_t header_bytes = 0;
  uint64_t header_checksum = 0;
  std::vector<StoredPiece> pieces;

  int64_t bytes() const;
};

struct StoredModelFile {
  std::string name;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

struct Manifest {
  int64_t sequence = 0;
  std::string zerod_version;
  CheckpointHeader header;
  std::vector<StoredShard> shards;
  std::vector<StoredModelFile> model_files;
};

// These point into a manifest.
struct PieceLocation {
  const StoredShard* shard = nullptr;
  const StoredPiece* piece = nullptr;
  int64_t file_offset = 0;
};
struct IndexedTensor {
  const CheckpointTensor* tensor = nullptr;
  std::map<std::string_view, std::vector<PieceLocation>> slots;  // Each sorted by element.
};
struct ManifestIndex {
  std::map<std::string_view, IndexedTensor> tensors;
  std::map<std::string_view, std::string_view> aliases;  // To names.
};

// Checks every rule and limit, for writers and readers alike. A broken one is InvalidArgument.
absl::StatusOr<ManifestIndex> IndexManifest(const Manifest& manifest);
absl::Status CheckModelFileName(std::string_view name);

bool IsUtf8(std::string_view text);

// The start of a manifest, unverified.
struct Preamble {
  int64_t format_version = 0;  // 0 if it has none, like `sequence`.
  int64_t sequence = 0;
};
// Unimplemented for a newer format.
absl::StatusOr<Preamble> ReadPreamble(const std::filesystem::path& dir, FileSystem& system);

absl::StatusOr<std::string> EncodeManifest(const Manifest& manifest);
// These check the version, the checksum and the types. IndexManifest() checks the rest.
absl::StatusOr<Manifest> DecodeManifest(std::string_view text, std::string_view name);
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& dir, FileSystem& system);

// What a rank tells the publisher. `save` names the staging folder.
std::string EncodeShardRecord(std::string_view save, const StoredShard& shard);
absl::StatusOr<StoredShard> ParseShardRecord(std::string_view save, std::string_view record);

}  // namespace zerod

#endif  // ZEROD_STORAGE_CHECKPOINT_MANIFEST_H_
