// Listing and deleting. Saving is in save.cc.

#include "storage/checkpoint/checkpoint_root.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/checkpoint/layout.h"
#include "storage/checkpoint/manifest.h"
#include "storage/files.h"
#include "storage/objects/object_store.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

fs::path FolderOf(const fs::path& root, std::string_view tag, FileSystem& system) {
  const fs::path replaced = root / HiddenName(tag, kReplaced);
  return IsDirectory(root / tag, system) || !IsDirectory(replaced, system) ? root / tag : replaced;
}

int64_t SequenceOfUnusable(const fs::path& dir, FileSystem& system) {
  const absl::StatusOr<Manifest> manifest = ReadManifest(dir, system);
  return manifest.ok() ? manifest->sequence : std::numeric_limits<int64_t>::max();
}

// The folders of a root in an object store, by their names.
struct StoredFolders {
  static absl::StatusOr<StoredFolders> Of(const fs::path& root) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, ListObjects(root));
    std::map<std::string, std::set<std::string>> contents;
    for (const ObjectStore::Object& object : objects) {
      const fs::path inner = object.path.lexically_relative(root);
      if (inner.has_parent_path()) contents[*inner.begin()].insert(*++inner.begin());
    }
    const auto is_of_save = [](const std::string& name) {
      return IsShardFileName(name) || name == kModelFilesDir;
    };
    StoredFolders folders;
    for (const auto& [name, files] : contents) {
      if (!IsTag(name) || files.contains(std::string(kDamagedMark))) continue;
      if (files.contains(std::string(kManifestFile))) {
        folders.published.push_back({name, name});
      } else if (fs::path(name).has_extension() && std::ranges::all_of(files, is_of_save)) {
        folders.unfinished.push_back({name, name});
      }
    }
    return folders;
  }

  std::vector<RootEntry> published;
  std::vector<RootEntry> unfinished;
};

absl::StatusOr<std::vector<RootEntry>> ListCheckpointFolders(const fs::path& root,
                                                             FileSystem& system) {
  if (IsUrl(root.native())) {
    ZEROD_ASSIGN_OR_RETURN(StoredFolders folders, StoredFolders::Of(root));
    return std::move(folders.published);
  }
  ZEROD_ASSIGN_OR_RETURN(std::vector<RootEntry> found, ListRoot(root, system));
  std::erase_if(found, [&](const RootEntry& entry) {
    const fs::path dir = FolderOf(root, entry.tag, system);
    return dir.filename() != entry.name || !IsCheckpointFolder(dir, system);
  });
  return found;
}

}  // namespace

absl::Status CheckTag(std::string_view tag) {
  if (IsTag(tag)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "'", absl::CHexEscape(tag),
      "' cannot name a checkpoint. Use 1 to 100 letters, digits, '_', '-' and '.', and start with "
      "neither '.' nor '-'"));
}

absl::StatusOr<Checkpoint> CheckpointRoot::Open(std::string_view tag) const {
  ZEROD_RETURN_IF_ERROR(CheckTag(tag));
  if (!in_store()) return Checkpoint::Open(FolderOf(dir_, tag, *system_), *system_);
  absl::StatusOr<Checkpoint> exact = Checkpoint::Open(dir_ / tag, *system_);
  if (!absl::IsNotFound(exact.status())) return exact;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List());
  for (const Entry& entry : entries) {
    if (TagOfFolder(dir_ / entry.tag) == tag) return entry.checkpoint;
  }
  return exact;
}

absl::StatusOr<std::vector<CheckpointRoot::Entry>> CheckpointRoot::List() const {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<RootEntry> found, ListCheckpointFolders(dir_, *system_));
  // Only checkpoints copied in from another root can tie, and then the step decides.
  std::map<std::tuple<int64_t, int64_t, std::string>, Entry, std::greater<>> newest_first;
  for (const RootEntry& candidate : found) {
    const fs::path dir = dir_ / candidate.name;
    const absl::StatusOr<Checkpoint> opened = Checkpoint::Open(dir, *system_);
    if (absl::IsUnavailable(opened.status())) return opened.status();
    const int64_t sequence = opened.ok() ? opened->sequence() : SequenceOfUnusable(dir, *system_);
    const int64_t step = opened.ok() ? opened->header().step_state.step : 0;
    newest_first[{sequence, step, candidate.tag}] = {candidate.tag, opened};
  }
  std::vector<Entry> entries;
  entries.reserve(newest_first.size());
  for (auto& [order, entry] : newest_first) entries.push_back(std::move(entry));
  return entries;
}

absl::StatusOr<std::vector<CheckpointRoot::Entry>> CheckpointRoot::Candidates() const {
  ZEROD_ASSIGN_OR_RETURN(std::vector<Entry> entries, List());
  for (const Entry& entry : entries) {
    if (absl::IsUnimplemented(entry.checkpoint.status())) return entry.checkpoint.status();
  }
  return entries;
}

bool HasAutomaticTag(const Checkpoint& checkpoint, std::string_view prefix) {
  return TagOfFolder(checkpoint.dir()) == absl::StrCat(prefix, checkpoint.header().step_state.step);
}

absl::StatusOr<std::vector<std::string>> CheckpointRoot::Retain(
    std::string_view prefix, int keep, std::span<const std::string> spared) const {
  if (keep < 1) return absl::InvalidArgumentError("at least 1 checkpoint must be kept");
  ZEROD_RETURN_IF_ERROR(SettleReplacements(dir_, *system_));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List());
  std::vector<std::string> deleted;
  for (const auto& [tag, checkpoint] : entries) {
    if (!checkpoint.ok() || !HasAutomaticTag(*checkpoint, prefix)) continue;
    // A link must not be kept in place of a folder: its target may go at any time.
    ZEROD_ASSIGN_OR_RETURN(const FileSystem::Info info, system_->Examine(dir_ / tag));
    if (info.is_link || keep-- > 0) continue;
    const auto leads_here = [folder = dir_ / tag](const std::string& path) {
      std::error_code missing;
      return path == folder || path == folder.parent_path() / TagOfFolder(folder) ||
             fs::equivalent(path, folder, missing);
    };
    if (std::ranges::any_of(spared, leads_here)) continue;
    ZEROD_RETURN_IF_ERROR(DeleteFromRoot(dir_, {tag, tag}, *system_));
    deleted.push_back(tag);
  }
  return deleted;
}

absl::StatusOr<fs::path> CheckpointRoot::SetAside(std::string_view tag) const {
  ZEROD_RETURN_IF_ERROR(SettleReplacements(dir_, *system_));
  absl::Status opened = Open(tag).status();
  if (absl::IsInvalidArgument(opened) || absl::IsNotFound(opened) ||
      absl::IsUnimplemented(opened)) {
    return opened;
  }
  if (in_store()) {
    ZEROD_RETURN_IF_ERROR(WriteNewFile(dir_ / tag / kDamagedMark, "", *system_));
    return dir_ / tag;
  }
  fs::path aside;
  for (int i = 1; aside.empty() || system_->Examine(aside).ok(); ++i) {
    aside = dir_ / absl::StrCat(tag, "~damaged-", i);
  }
  ZEROD_RETURN_IF_ERROR(system_->Rename(dir_ / tag, aside));
  ZEROD_RETURN_IF_ERROR(system_->SyncDirectory(dir_));
  return aside;
}

absl::Status CheckpointRoot::Sweep() const {
  if (in_store()) {
    ZEROD_ASSIGN_OR_RETURN(const StoredFolders folders, StoredFolders::Of(dir_));
    absl::Status status = AbortUploads(dir_);
    for (const RootEntry& entry : folders.unfinished)
      status.Update(RemoveAll(dir_ / entry.name, *system_));
    return status;
  }
  ZEROD_RETURN_IF_ERROR(SettleReplacements(dir_, *system_));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<RootEntry> entries, ListRoot(dir_, *system_));
  absl::Status status;
  for (const RootEntry& entry : entries) {
    // Renaming first stops a frozen publisher that wakes from publishing a half-deleted folder.
    if (entry.role == kDeleting || entry.role.starts_with(kSaving)) {
      status.Update(DeleteFromRoot(dir_, entry, *system_));
    }
  }
  return status;
}

}  // namespace zerod
