// The process that sends metrics.jsonl to Weights & Biases and MLflow: python/zerod/trackers.py.
// Whoever writes that file starts it. Nothing that happens to it reaches the job.

#ifndef ZEROD_JOB_OUTPUT_TRACKERS_H_
#define ZEROD_JOB_OUTPUT_TRACKERS_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "core/job_spec.h"
#include "host/subprocess.h"
#include "storage/descriptor.h"

namespace zerod {

// Under --out.
inline constexpr char kTrackersDir[] = "state/trackers";
inline constexpr char kTrackerSettings[] = "state/trackers/settings.json";

// For rank 0, since a script's config is known only there.
absl::Status WriteTrackerSettings(const JobSpec& job, const std::string& config_json);

class Trackers {
 public:
  // `note` gets lines for the user, on any thread.
  Trackers(std::filesystem::path out_dir, std::function<void(const std::string&)> note)
      : out_dir_(std::move(out_dir)), note_(std::move(note)) {}
  ~Trackers() { Finish(); }

  // Does nothing until there are settings, or after it has started once.
  void StartIfWanted();
  // Waits while the last steps are sent, for a minute at most. They also are if this process dies.
  void Finish();

 private:
  absl::Status Start();

  const std::filesystem::path out_dir_;
  const std::function<void(const std::string&)> note_;
  bool started_ = false;
  Descriptor lifeline_;
  std::unique_ptr<Subprocess> process_;
  std::thread listener_;
};

}  // namespace zerod

#endif  // ZEROD_JOB_OUTPUT_TRACKERS_H_
