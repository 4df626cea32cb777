// Turns the user's data into a token cache.

#ifndef ZEROD_DATA_PREPARE_DATA_H_
#define ZEROD_DATA_PREPARE_DATA_H_

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"

namespace zerod {

struct PreparedData {
  std::string summary;  // One line on the rows.
  std::vector<std::string> warnings;
  std::vector<std::filesystem::path> files;  // Those that the rows come from.
  bool reused = false;
};

struct PrepareOptions {
  // A cache that may exist. It is taken over if it was made from the same bytes in the same way.
  std::filesystem::path earlier_cache;
  // Called often, on the caller's thread, with the part of the tokenizing that is done.
  std::function<void(double)> on_progress;
};

// Writes `cache_file`, whole or not at all. Bad data is an InvalidArgument error that names the
// file and the line.
absl::StatusOr<PreparedData> PrepareData(const DataRequest& request,
                                         const std::filesystem::path& cache_file,
                                         const PrepareOptions& options = {});

}  // namespace zerod

#endif  // ZEROD_DATA_PREPARE_DATA_H_
