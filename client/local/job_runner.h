// Sees one job through on a local cluster, whatever happens to its processes.

#ifndef ZEROD_CLIENT_LOCAL_JOB_RUNNER_H_
#define ZEROD_CLIENT_LOCAL_JOB_RUNNER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/client.h"
#include "client/local/local_cluster.h"
#include "client/terminal/console.h"
#include "client/terminal/progress.h"
#include "host/stop_signals.h"
#include "job/output/job_report.h"
#include "job/output/trackers.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/train_options.h"

namespace zerod {

// While it exists, a signal pauses the job or cancels a script, and an urgent one ends Run() at
// once.
class JobRunner {
 public:
  JobRunner(const TrainOptions& options, const OutFolder& out, v1::SubmitJobRequest request,
            JobReport& report, StopSignals& signals, Console& console);

  // Returns the status of a job that has ended or was paused by a signal, or Cancelled after an
  // urgent signal. Either way, no process is left.
  absl::StatusOr<v1::JobStatus> Run();

  // After Run(): brings the report up to date and, if the job has succeeded, writes its summary.
  absl::Status CompleteReport(const absl::StatusOr<v1::JobStatus>& end);

  // The latest that arrived.
  const v1::JobStatus& status() const { return status_; }

 private:
  absl::Status Attend(Client& client, LocalCluster& cluster);
  absl::Status Take(const v1::WatchJobResponse& news, Client& client, LocalCluster& cluster);
  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(Client& client, int64_t after_step) const;
  void Report(const v1::WatchJobResponse& news, Client& client);
  bool Stopped() const;
  bool is_script() const { return request_.spec().has_script(); }
  void CheckReport(const absl::Status& status);
  // Ends the call in progress, and with an error also Run().
  void Interrupt(const absl::Status& error);

  const TrainOptions& options_;
  const OutFolder& out_;
  const v1::SubmitJobRequest request_;
  JobReport& report_;
  StopSignals& signals_;
  Console& console_;
  Progress progress_;
  Trackers trackers_;
  std::map<int64_t, double> early_evaluations_;  // Of steps that the report has yet to get.
  Client::Place position_;
  v1::JobStatus status_;
  bool pausing_ = false;
  bool report_is_behind_ = false;
  absl::Mutex mutex_;
  std::shared_ptr<Client> client_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  const StopSignals::Handler handler_;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_LOCAL_JOB_RUNNER_H_
