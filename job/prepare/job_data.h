// From the data flags of `train` to token caches.

#ifndef ZEROD_JOB_PREPARE_JOB_DATA_H_
#define ZEROD_JOB_PREPARE_JOB_DATA_H_

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"
#include "job/prepare/job_model.h"
#include "job/prepare/observer.h"
#include "job/prepare/train_options.h"

namespace zerod {

// Checks what needs no model.
absl::Status CheckDataOptions(const TrainOptions& options);

// For --data. Refuses a --seq-len that the model cannot take.
absl::StatusOr<DataRequest> DataRequestFor(const TrainOptions& options, const FoundModel& found);

struct JobData {
  std::string summary;  // A line for --data, and one for --eval-data.
  std::vector<std::string> warnings;
  std::set<int32_t> end_tokens;  // Those that end the answers in --data.
  std::vector<DataPart> parts;   // With --data-weights.
};

// Writes `token_cache` and, if the job evaluates, EvalCacheOf() it. Takes over `earlier_cache` and
// its companion where nothing has changed. `resumed_rows` is as in PrepareOptions.
absl::StatusOr<JobData> PrepareJobData(const TrainOptions& options, const DataRequest& request,
                                       const std::filesystem::path& token_cache,
                                       const std::filesystem::path& earlier_cache,
                                       const std::string& resumed_rows, Observer& observer);

inline std::filesystem::path EvalCacheOf(std::filesystem::path token_cache) {
  return token_cache.concat("-eval");
}

// JobSpec::eval_every for a job of `steps`.
int64_t EvalInterval(const TrainOptions& options, int64_t steps);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_DATA_H_
