// The calls of CheckpointRoot that make up a save.

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "core/version.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/checkpoint/layout.h"
#include "storage/checkpoint/manifest.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<fs::path> StagingFolder(const fs::path& root, const SaveId& id) {
  ZEROD_RETURN_IF_ERROR(CheckTag(id.tag));
  ZEROD_RETURN_IF_ERROR(CheckTag(id.attempt));
  if (IsUrl(root.native())) return root / absl::StrCat(id.tag, ".", id.attempt);
  return root / HiddenName(id.tag, absl::StrCat(kSaving, id.attempt));
}

absl::Status SaveFailed(const SaveId& id, const absl::Status& cause) {
  return {cause.code(), absl::StrCat("checkpoint ", id.tag, " was not saved: ", cause.message())};
}

absl::StatusOr<File> CreateShardFile(const fs::path& path, FileSystem& system) {
  ZEROD_RETURN_IF_ERROR(RemoveAll(path, system));  // A crash may have left one.
  // A rank that fails removes the folder if it is empty, perhaps between these two calls.
  for (int tries_left = 3;; --tries_left) {
    ZEROD_RETURN_IF_ERROR(CreateDirectories(path.parent_path(), system));
    absl::StatusOr<File> file = File::Create(path, system);
    if (tries_left == 0 || !absl::IsNotFound(file.status())) return file;
  }
}

absl::StatusOr<StoredShard> WriteShardFile(const fs::path& path, int rank,
                                           std::span<const ShardPiece> pieces, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(File file, CreateShardFile(path, system));
  ZEROD_ASSIGN_OR_RETURN(
      StoredShard shard,
      WriteShardBytes(rank, pieces, [&](std::string_view bytes) { return file.Append(bytes); }));
  ZEROD_RETURN_IF_ERROR(file.Sync());
  // The publisher syncs the folder too, but perhaps on another machine.
  ZEROD_RETURN_IF_ERROR(system.SyncDirectory(path.parent_path()));
  return shard;
}

absl::StatusOr<std::vector<StoredShard>> ParseRecords(const fs::path& staging,
                                                      std::span<const std::string> records) {
  std::vector<StoredShard> shards;
  for (const std::string& record : records) {
    ZEROD_ASSIGN_OR_RETURN(shards.emplace_back(),
                           ParseShardRecord(staging.filename().string(), record));
  }
  std::ranges::sort(shards, {}, &StoredShard::rank);
  return shards;
}

absl::Status CheckVisible(const fs::path& staging, const std::vector<StoredShard>& shards,
                          FileSystem& system) {
  std::vector<int> unseen;
  for (const StoredShard& shard : shards) {
    // Opening makes NFS fetch the size anew, where examining may answer from its cache.
    const absl::StatusOr<File> file = File::Open(staging / ShardFileName(shard.rank), system);
    if (!file.ok() && !absl::IsNotFound(file.status())) return file.status();
    if (!file.ok() || file->size() != shard.bytes()) unseen.push_back(shard.rank);
  }
  if (unseen.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "what ", unseen.size() == 1 ? "rank " : "ranks ", absl::StrJoin(unseen, ", "), " wrote to ",
      staging.parent_path().string(),
      " is not there for the others. All of a job's ranks must see the same file system there"));
}

absl::Status CheckReplaceable(const fs::path& target, FileSystem& system) {
  const absl::StatusOr<FileSystem::Info> info = system.Examine(target);
  if (absl::IsNotFound(info.status())) return absl::OkStatus();
  const absl::StatusOr<Preamble> preamble = ReadPreamble(target, system);
  if (preamble.ok() && preamble->format_version > 0 && preamble->sequence > 0)
    return absl::OkStatus();
  if (absl::IsUnimplemented(preamble.status())) return preamble.status();
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, system.List(target));
  // Without a manifest of ours it is a damaged checkpoint, or somebody's files.
  const auto shards = std::ranges::count_if(names, IsShardFileName);
  const auto others =
      std::ranges::count(names, kManifestFile) + std::ranges::count(names, kModelFilesDir);
  if (names.empty() || (shards > 0 && shards + others == std::ssize(names))) {
    return absl::IsNotFound(preamble.status()) ? absl::OkStatus() : preamble.status();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      target.string(), " exists and is not a checkpoint. Move it, or choose another tag"));
}

absl::StatusOr<int64_t> NextSequence(const fs::path& root, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<RootEntry> entries, ListRoot(root, system));
  int64_t highest = 0;
  for (const RootEntry& entry : entries) {
    if (!entry.role.empty()) continue;
    const absl::StatusOr<Preamble> preamble = ReadPreamble(root / entry.name, system);
    if (absl::IsUnavailable(preamble.status())) return preamble.status();
    highest = std::max(highest, preamble.value_or(Preamble()).sequence);
  }
  return highest + 1;
}

// An earlier save of the same name may have crashed, with more ranks or further on.
absl::Status RemoveAllButShards(const fs::path& staging, const std::vector<StoredShard>& shards,
                                FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, system.List(staging));
  std::set<std::string> strays(names.begin(), names.end());
  for (const StoredShard& shard : shards) strays.erase(ShardFileName(shard.rank));
  for (const std::string& name : strays) ZEROD_RETURN_IF_ERROR(RemoveAll(staging / name, system));
  return absl::OkStatus();
}

absl::StatusOr<StoredModelFile> MirrorModelFile(const fs::path& source_dir, const std::string& name,
                                                const fs::path& staging, FileSystem& system) {
  ZEROD_RETURN_IF_ERROR(CheckModelFileName(name));
  ZEROD_ASSIGN_OR_RETURN(const std::string content,
                         ReadFile(source_dir / name, kMaxModelFileBytes, system));
  const fs::path copy = staging / kModelFilesDir / name;
  ZEROD_RETURN_IF_ERROR(CreateDirectories(copy.parent_path(), system));
  ZEROD_RETURN_IF_ERROR(WriteNewFile(copy, content, system));
  ZEROD_RETURN_IF_ERROR(system.SyncDirectory(copy.parent_path()));
  return StoredModelFile{name, std::ssize(content), Checksum(content)};
}

// Adds all that the ranks did not write, and syncs it.
absl::Status CompleteFolder(const fs::path& staging, const CheckpointHeader& header,
                            std::span<const std::string> records, const ModelFiles& model_files,
                            FileSystem& system) {
  Manifest manifest{.zerod_version = kVersion, .header = header};
  ZEROD_ASSIGN_OR_RETURN(manifest.sequence, NextSequence(staging.parent_path(), system));
  ZEROD_ASSIGN_OR_RETURN(manifest.shards, ParseRecords(staging, records));
  ZEROD_RETURN_IF_ERROR(CheckVisible(staging, manifest.shards, system));
  ZEROD_RETURN_IF_ERROR(RemoveAllButShards(staging, manifest.shards, system));
  for (const std::string& name : model_files.names) {
    ZEROD_ASSIGN_OR_RETURN(manifest.model_files.emplace_back(),
                           MirrorModelFile(model_files.dir, name, staging, system));
  }
  ZEROD_RETURN_IF_ERROR(IndexManifest(manifest).status());
  ZEROD_ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest));
  ZEROD_RETURN_IF_ERROR(WriteNewFile(staging / kManifestFile, text, system));
  return system.SyncDirectory(staging);
}

// Afterwards the staging folder holds the checkpoint that lost: the old one, or after an error the
// new.
absl::Status MoveIntoPlace(const fs::path& staging, const std::string& tag, FileSystem& system) {
  const fs::path root = staging.parent_path();
  const fs::path target = root / tag;
  const fs::path aside = root / HiddenName(tag, kReplaced);
  const bool replaces = IsDirectory(target, system);
  ZEROD_RETURN_IF_ERROR(replaces ? SwapDirectories(staging, target, aside, system)
                                 : system.Rename(staging, target));
  absl::Status synced = system.SyncDirectory(root);
  if (!synced.ok()) {
    (replaces ? SwapDirectories(staging, target, aside, system) : system.Rename(target, staging))
        .IgnoreError();
  }
  return synced;
}

}  // namespace

absl::StatusOr<std::string> CheckpointRoot::WriteShard(const SaveId& id, int rank,
                                                       std::span<const ShardPiece> pieces) const {
  ZEROD_ASSIGN_OR_RETURN(const fs::path staging, StagingFolder(dir_, id));
  const fs::path path = staging / ShardFileName(rank);
  const absl::StatusOr<StoredShard> shard = WriteShardFile(path, rank, pieces, *system_);
  if (shard.ok()) return EncodeShardRecord(staging.filename().string(), *shard);
  system_->Remove(path).IgnoreError();
  system_->Remove(staging).IgnoreError();  // It stays if other ranks have files there.
  return SaveFailed(id, shard.status());
}

absl::Status CheckpointRoot::CheckShardsAreVisible(const SaveId& id,
                                                   std::span<const std::string> records) const {
  ZEROD_ASSIGN_OR_RETURN(const fs::path staging, StagingFolder(dir_, id));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<StoredShard> shards, ParseRecords(staging, records));
  return CheckVisible(staging, shards, *system_);
}

absl::Status CheckpointRoot::Publish(const SaveId& id, const CheckpointHeader& header,
                                     std::span<const std::string> records,
                                     const ModelFiles& model_files) const {
  ZEROD_ASSIGN_OR_RETURN(const fs::path staging, StagingFolder(dir_, id));
  if (in_store()) {
    const absl::Status status = CompleteFolder(staging, header, records, model_files, *system_);
    if (!status.ok()) Discard(id).IgnoreError();
    return status.ok() ? status : SaveFailed(id, status);
  }
  absl::Status status = SettleReplacements(dir_, *system_);
  if (status.ok()) status = CheckReplaceable(dir_ / id.tag, *system_);
  if (status.ok()) status = CompleteFolder(staging, header, records, model_files, *system_);
  if (status.ok()) status = MoveIntoPlace(staging, id.tag, *system_);
  Discard(id).IgnoreError();
  return status.ok() ? status : SaveFailed(id, status);
}

fs::path CheckpointRoot::PathOf(const SaveId& id) const {
  return in_store() ? StagingFolder(dir_, id).value_or(dir_ / id.tag) : dir_ / id.tag;
}

absl::Status CheckpointRoot::Discard(const SaveId& id) const {
  ZEROD_ASSIGN_OR_RETURN(const fs::path staging, StagingFolder(dir_, id));
  if (in_store()) return DeleteFromRoot(dir_, {staging.filename()}, *system_);
  // With a manifest it may have been at the tag, and a power cut must not bring it back in parts.
  if (IsFile(staging / kManifestFile, *system_))
    ZEROD_RETURN_IF_ERROR(system_->SyncDirectory(dir_));
  return RemoveAll(staging, *system_);
}

}  // namespace zerod
