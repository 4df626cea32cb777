#include "storage/checkpoint/layout.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "storage/files.h"

namespace zerod {

namespace fs = std::filesystem;

bool IsTag(std::string_view text) {
  return !text.empty() && text.size() <= 100 && text[0] != '.' && text[0] != '-' &&
         std::ranges::all_of(text, [](char c) {
           return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
         });
}

std::string TagOfFolder(const fs::path& dir) {
  return IsUrl(dir.native()) ? dir.stem() : dir.filename();
}

std::string HiddenName(std::string_view tag, std::string_view role) {
  return absl::StrCat(".", tag, "~", role);
}

std::string ShardFileName(int rank) { return absl::StrFormat("shard-%05d.safetensors", rank); }

bool IsShardFileName(std::string_view name) {
  return name.starts_with("shard-") && name.ends_with(".safetensors");
}

bool IsCheckpointFolder(const fs::path& dir, FileSystem& system) {
  if (!IsDirectory(dir, system)) return false;
  const absl::StatusOr<std::vector<std::string>> names = system.List(dir);
  return !names.ok() || std::ranges::any_of(*names, [](const std::string& name) {
    return name == kManifestFile || IsShardFileName(name);
  });
}

absl::StatusOr<std::vector<RootEntry>> ListRoot(const fs::path& root, FileSystem& system) {
  std::vector<RootEntry> entries;
  const absl::StatusOr<std::vector<std::string>> names = system.List(root);
  if (absl::IsNotFound(names.status())) return entries;
  ZEROD_RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) {
    RootEntry entry{name, name};
    if (const size_t mark = name.find('~'); name[0] == '.' && mark < name.size() - 1) {
      entry = {name, name.substr(1, mark - 1), name.substr(mark + 1)};
    }
    if (IsTag(entry.tag)) entries.push_back(entry);
  }
  return entries;
}

absl::Status DeleteFromRoot(const fs::path& root, const RootEntry& entry, FileSystem& system) {
  if (IsUrl(root.native())) {
    ZEROD_RETURN_IF_ERROR(system.Remove(root / entry.name / kManifestFile));
    return RemoveAll(root / entry.name, system);
  }
  const fs::path doomed = root / HiddenName(entry.tag, kDeleting);
  // What makes this folder needless must be durable first, though its writer may have been killed.
  ZEROD_RETURN_IF_ERROR(system.SyncDirectory(root));
  ZEROD_RETURN_IF_ERROR(RemoveAll(doomed, system));
  if (entry.role == kDeleting) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(system.Rename(root / entry.name, doomed));
  ZEROD_RETURN_IF_ERROR(system.SyncDirectory(root));
  // NFS keeps a folder whose files are still open. It is out of the way, and a sweep gets it later.
  RemoveAll(doomed, system).IgnoreError();
  return absl::OkStatus();
}

absl::Status SettleReplacements(const fs::path& root, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<RootEntry> entries, ListRoot(root, system));
  for (const RootEntry& entry : entries) {
    if (entry.role != kReplaced) continue;
    ZEROD_RETURN_IF_ERROR(IsDirectory(root / entry.tag, system)
                              ? DeleteFromRoot(root, entry, system)
                              : system.Rename(root / entry.name, root / entry.tag));
  }
  return absl::OkStatus();
}

}  // namespace zerod
