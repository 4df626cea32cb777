// The names in a root and in a checkpoint. Those that are not tags have a '~', which no tag has.

#ifndef ZEROD_STORAGE_CHECKPOINT_LAYOUT_H_
#define ZEROD_STORAGE_CHECKPOINT_LAYOUT_H_

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "storage/file_system.h"

namespace zerod {

inline constexpr std::string_view kManifestFile = "manifest.json";
inline constexpr std::string_view kModelFilesDir = "model_files";

// What a hidden folder of a root, ".TAG~ROLE", is for.
inline constexpr std::string_view kSaving = "saving-";  // The attempt follows.
inline constexpr std::string_view kDeleting = "deleting";
// The old checkpoint, while a new one replaces it by two renames. It stands in for a missing TAG.
inline constexpr std::string_view kReplaced = "replaced";

// An object store renames nothing. So there a save writes to ROOT/TAG.ATTEMPT, which is a
// checkpoint from the moment that it has a manifest, and until it loses that or gets this file.
inline constexpr std::string_view kDamagedMark = "damaged";

bool IsTag(std::string_view text);
// The name of a checkpoint's folder, less any attempt.
std::string TagOfFolder(const std::filesystem::path& dir);
// Whether `text` names that folder, with or without its attempt.
inline bool HasTag(const std::filesystem::path& dir, std::string_view text) {
  return TagOfFolder(dir) == text || dir.filename().native() == text;
}
std::string HiddenName(std::string_view tag, std::string_view role);

std::string ShardFileName(int rank);
bool IsShardFileName(std::string_view name);

// Whether `dir` has a manifest or a shard, good or bad. True too if it cannot be listed.
bool IsCheckpointFolder(const std::filesystem::path& dir, FileSystem& system);

struct RootEntry {
  std::string name;
  std::string tag;
  std::string role;  // Empty for ROOT/TAG itself.
};

// Leaves out names that are not of these forms. Empty if there is no root.
absl::StatusOr<std::vector<RootEntry>> ListRoot(const std::filesystem::path& root,
                                                FileSystem& system);

// Deletes a folder of the root so that a crash leaves it whole, or under a name that is swept.
absl::Status DeleteFromRoot(const std::filesystem::path& root, const RootEntry& entry,
                            FileSystem& system);

// Completes or undoes each replacement that a crash interrupted, so that ROOT/TAG is the truth.
absl::Status SettleReplacements(const std::filesystem::path& root, FileSystem& system);

}  // namespace zerod

#endif  // ZEROD_STORAGE_CHECKPOINT_LAYOUT_H_
