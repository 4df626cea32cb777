// The flags that describe a job. `train`, `submit` and `plan` declare them here, and the worker
// that prepares a submitted job parses them again, so a new flag needs no change to the protocol.

#ifndef ZEROD_JOB_PREPARE_TRAIN_FLAGS_H_
#define ZEROD_JOB_PREPARE_TRAIN_FLAGS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/prepare/train_options.h"

namespace CLI {
class App;
}  // namespace CLI

namespace zerod {

// Every member of `options` but those of the local processes: `lease` and `rank_program`. A flag
// whose value is a path has the type PATH, FILE or DIR, so that `submit` makes it absolute.
void AddJobFlags(CLI::App& app, TrainOptions& options);
// Those that `zerod eval` has.
void AddEvalFlags(CLI::App& app, TrainOptions& options);

inline bool IsPathType(std::string_view type) {
  return type == "PATH" || type == "FILE" || type == "DIR";
}

// `words` are those flags, --model, --data and --out among them. Errors are InvalidArgument.
absl::StatusOr<TrainOptions> ParseJobFlags(const std::vector<std::string>& words);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_TRAIN_FLAGS_H_
