// A job's curves for TensorBoard, which the config's `tensorboard` key asks for.

#ifndef ZEROD_JOB_OUTPUT_EVENT_LOG_H_
#define ZEROD_JOB_OUTPUT_EVENT_LOG_H_

#include <cstdint>
#include <filesystem>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "core/config/config.h"
#include "core/step_rule.h"
#include "job/output/event_file.h"

namespace zerod {

// output_path/job_name. A relative output_path starts at `out_dir`, and an empty one is
// "tensorboard". The job's name makes exactly one folder, whatever it holds.
std::filesystem::path TensorBoardDir(const TensorBoardConfig& config,
                                     const std::filesystem::path& out_dir);

// One generation's part. Its tags, and its axis of samples, are DeepSpeed's. An error leaves it
// usable: the next call retries.
class EventLog {
 public:
  // The generation starts after `step`. Whatever earlier ones wrote of later steps will be void.
  EventLog(const TrainConfig& config, const std::filesystem::path& out_dir, int64_t step,
           absl::Time now);

  // Creates the file, unless that is done.
  absl::Status Open(absl::Time now);
  absl::Status AddStep(const StepDecision& decision, absl::Time now);
  // Into the run "eval" below dir(). A generation may evaluate the step that it starts after, so
  // these are void from an earlier point than the steps are, and TensorBoard voids by run.
  absl::Status AddEvaluation(int64_t step, double loss, absl::Time now);

  const std::filesystem::path& dir() const { return dir_; }

 private:
  std::filesystem::path dir_;
  int64_t samples_per_step_;
  bool scales_loss_;
  int64_t start_step_;
  absl::Time last_step_time_;
  std::optional<EventFile> steps_;
  std::optional<EventFile> evaluations_;
};

}  // namespace zerod

#endif  // ZEROD_JOB_OUTPUT_EVENT_LOG_H_
