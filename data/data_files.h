// The files that a value of --data names. Nothing here opens one.

#ifndef ZEROD_DATA_DATA_FILES_H_
#define ZEROD_DATA_DATA_FILES_H_

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

struct DataFiles {
  enum class Kind { kFile, kFolder, kGlob };

  Kind kind = Kind::kFile;
  // In name order, with their links unresolved. Without hidden files and any run's --out.
  std::vector<std::filesystem::path> files;
};

// A path that does not exist is a glob if it has *, ? or [. There ** stands for any folders. A path
// or a glob that names nothing is InvalidArgument.
absl::StatusOr<DataFiles> ListDataFiles(const std::filesystem::path& data);

// For a glob, the folder in which the search begins; otherwise `data`.
std::filesystem::path DataBase(const std::filesystem::path& data);

}  // namespace zerod

#endif  // ZEROD_DATA_DATA_FILES_H_
