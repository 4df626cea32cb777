// A job's flags as a file: what --job reads, and the job.json that each run leaves.

#ifndef ZEROD_JOB_PREPARE_JOB_FILE_H_
#define ZEROD_JOB_PREPARE_JOB_FILE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/prepare/train_options.h"

namespace CLI {
class App;
}  // namespace CLI

namespace zerod {

inline constexpr char kJobFile[] = "job.json";

// The parser only skips it: call WithJobFile() first.
void AddJobFileFlag(CLI::App& command);

// `words` follow the command's name. If --job is among them, the flags of its file are put in
// front, but for those that `words` replace. Errors are InvalidArgument.
absl::StatusOr<std::vector<std::string>> WithJobFile(const CLI::App& command,
                                                     std::vector<std::string> words);

// The text of job.json. It has the resolved config, and absolute paths.
std::string RecordJob(const TrainOptions& options, const JobSpec& job);
bool IsRecordOfJob(const std::string& text);

// A warning for each input that is not what `options.recorded` says.
std::vector<std::string> CompareWithRecord(const TrainOptions& options, const JobSpec& job);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_FILE_H_
