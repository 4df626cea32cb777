// Folders of credentials, and backups.

#ifndef ZEROD_CLIENT_COMMANDS_SECRET_FOLDER_H_
#define ZEROD_CLIENT_COMMANDS_SECRET_FOLDER_H_

#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <system_error>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "core/status_macros.h"
#include "storage/files.h"

namespace zerod {

// Makes `dir`, whole or not at all, with what `fill` writes. Only its owner can read it.
inline absl::Status WriteSecretFolder(
    const std::string& dir, absl::FunctionRef<absl::Status(const std::filesystem::path&)> fill) {
  std::error_code error;
  if (std::filesystem::exists(dir, error) &&
      !(IsDirectory(dir) && std::filesystem::is_empty(dir, error))) {
    return absl::InvalidArgumentError(dir +
                                      " exists, and is never overwritten. Name a new folder.");
  }
  ZEROD_ASSIGN_OR_RETURN(const StagedPath staged, StagedPath::For(dir));
  umask(S_IRWXG | S_IRWXO);
  ZEROD_RETURN_IF_ERROR(CreateDirectories(staged.path()));
  ZEROD_RETURN_IF_ERROR(fill(staged.path()));
  ZEROD_RETURN_IF_ERROR(FileSystem::Real().SyncDirectory(staged.path()));
  // Unlike Publish(), this fails if the folder has been filled meanwhile.
  ZEROD_RETURN_IF_ERROR(FileSystem::Real().Rename(staged.path(), dir));
  return FileSystem::Real().SyncDirectory(staged.path().parent_path());
}

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_SECRET_FOLDER_H_
