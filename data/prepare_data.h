// Turns the user's data into a token cache.

#ifndef ZEROD_DATA_PREPARE_DATA_H_
#define ZEROD_DATA_PREPARE_DATA_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"

namespace zerod {

struct PreparedData {
  std::string summary;  // A line on the rows of each source.
  std::vector<std::string> warnings;
  std::vector<std::filesystem::path> files;  // Those that the rows come from.
  std::set<int32_t> end_tokens;              // Those that end the answers.
  std::vector<int64_t> part_rows;            // Of each source, if there are several.
  bool reused = false;
};

struct PrepareOptions {
  // A cache that may exist. It is taken over if it was made from the same bytes in the same way.
  std::filesystem::path earlier_cache;
  // Called often, on the caller's thread, with the part of the tokenizing that is done.
  std::function<void(double)> on_progress;
  // The fingerprint of the rows of a job that is being resumed. If `earlier_cache` has those, and
  // only zerod's rules have changed since, the job keeps them.
  std::string resumed_rows;
};

// Writes `cache_file`, whole or not at all. Bad data is an InvalidArgument error that names the
// file and the line.
absl::StatusOr<PreparedData> PrepareData(const DataRequest& request,
                                         const std::filesystem::path& cache_file,
                                         const PrepareOptions& options = {});

}  // namespace zerod

#endif  // ZEROD_DATA_PREPARE_DATA_H_
