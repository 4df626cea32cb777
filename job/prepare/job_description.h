// JobSpec::description: what `train` notes of a job, and compares before it resumes one.

#ifndef ZEROD_JOB_PREPARE_JOB_DESCRIPTION_H_
#define ZEROD_JOB_PREPARE_JOB_DESCRIPTION_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

// Beside a JobDescription's keys: the name of a registered model's data for evaluation.
inline constexpr char kRegisteredEvalKey[] = "registered_eval_data";

// What stands for the content of a rank program's data.
inline std::string RegisteredDataFingerprint(const std::string& name, int64_t rows,
                                             const std::string& version) {
  return name + " (" + std::to_string(rows) + " rows, version '" + version + "')";
}

struct JobDescription {
  // `config_json` is stored beside the map, in a spec and in a manifest alike.
  static absl::StatusOr<JobDescription> FromMap(const std::map<std::string, std::string>& map,
                                                std::string config_json);
  std::map<std::string, std::string> ToMap() const;

  std::string config_json;
  std::string model_config;  // The text of its config.json.
  std::string model_dir;
  std::string model_fingerprint;
  std::string data_fingerprint;
  std::string export_dtype;
  bool from_scratch = false;
  bool shuffle = true;
  int64_t steps = 0;
  std::optional<int64_t> row_limit;
  int threads = 1;
  int batch_workers = 1;  // The number of workers with which the config gave the batch's shape.
  // What the default precision was chosen for. The job keeps it on any other machine.
  bool fast_bf16 = false;
};

// A phrase for each way in which `now` trains something else than `before`. Its length, where its
// files lie, and how the work is spread over processes and memory are not among them.
std::vector<std::string> JobDifferences(const JobDescription& before, const JobDescription& now);

// The same, for two resolved configs.
std::vector<std::string> ConfigDifferences(const std::string& before, const std::string& now);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_DESCRIPTION_H_
