// Reads one checkpoint. docs/checkpoints.md gives the format.
//
// In this folder, DataLoss means a damaged checkpoint, and Unimplemented one of a newer format.

#ifndef ZEROD_STORAGE_CHECKPOINT_CHECKPOINT_H_
#define ZEROD_STORAGE_CHECKPOINT_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "storage/checkpoint/header.h"
#include "storage/checkpoint/manifest.h"
#include "storage/file_system.h"

namespace zerod {

// Cheap to copy, and thread-safe. The files that it has read stay open until its last copy is gone.
class Checkpoint {
 public:
  // Checks the manifest, and that every file is there at its size. NotFound if `dir` is not.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& dir,
                                         FileSystem& system = FileSystem::Real());

  // Of a state that is in no folder. `read` gives the bytes of a rank's shard.
  using ShardReader = std::function<absl::Status(int rank, int64_t offset, std::span<char> out)>;
  static absl::StatusOr<Checkpoint> Of(const std::string& name, Manifest manifest,
                                       ShardReader read);

  const std::filesystem::path& dir() const;
  const CheckpointHeader& header() const;
  const std::string& zerod_version() const;  // That saved it.
  int64_t sequence() const;                  // Higher for a later save into the same root.
  int64_t bytes() const;                     // Of all its files but the manifest.

  // By name or alias. Null if there is none.
  const CheckpointTensor* Find(std::string_view name) const;

  // Fills `out` with a slot's elements from element `offset` on, in the slot's own dtype. It reads
  // and verifies only the chunks of 1 MiB that the range touches, and holds two of them at most.
  // After an error, `out` may hold anything. A tensor or slot that is not there is NotFound.
  absl::Status Read(std::string_view name, std::string_view slot, int64_t offset,
                    std::span<char> out) const;
  // The same, converted from F64, F32, F16 or BF16.
  absl::Status ReadFloats(std::string_view name, std::string_view slot, int64_t offset,
                          std::span<float> out) const;

  // The verified content of the mirrored files, by their names in the model's folder.
  absl::StatusOr<std::map<std::string, std::string>> ReadModelFiles() const;

  // Checks one of `parts` shares of about equal size, which together are every byte of every file.
  absl::Status Verify(int part = 0, int parts = 1) const;

 private:
  class Reader;
  explicit Checkpoint(std::shared_ptr<Reader> reader) : reader_(std::move(reader)) {}

  std::shared_ptr<Reader> reader_;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_CHECKPOINT_CHECKPOINT_H_
