// The two ways to run a job, `zerod train` and a cluster, as their user sees them. Failures throw.

#ifndef ZEROD_TESTS_SOAK_DEPLOYMENT_H_
#define ZEROD_TESTS_SOAK_DEPLOYMENT_H_

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "tests/soak/testbed.h"

namespace zerod::soak {

struct JobView {
  enum class State { kWaiting, kRunning, kPaused, kSucceeded, kFailed };

  bool ended() const { return state >= State::kSucceeded; }

  State state = State::kWaiting;
  int64_t generation = 0;
  int64_t start_step = 0;  // Of the generation.
  int64_t step = 0;
  int64_t checkpoint_step = 0;
  int64_t settled_step = 0;  // Of its latest save that was committed or has failed.
  bool has_replica = false;
  int workers = 0;
  std::string error;
};

struct DeploymentOptions {
  Words flags;  // Of the job, but for --out and the next two.
  int stage = 0;
  int workers = 0;
  absl::Duration lease;
};

class Deployment {
 public:
  // Both start the job, on gated ranks.
  static std::unique_ptr<Deployment> Train(const Testbed& testbed, DeploymentOptions options);
  static std::unique_ptr<Deployment> Cluster(const Testbed& testbed, DeploymentOptions options,
                                             const std::filesystem::path& inputs);
  // Kills what it has started.
  virtual ~Deployment() = default;

  // Nothing while the coordinator does not answer. It also starts again what a user or a service
  // manager would: a cluster's daemons, and a `train` that was killed or terminated from here.
  virtual std::optional<JobView> Poll() = 0;
  // After the job has failed: its command again, at the next stage.
  virtual void RunAgain() = 0;

  // Returns once the request is stored and the pool has that many workers.
  virtual void Resize(int workers) = 0;
  virtual void Pause() = 0;
  virtual void Resume() = 0;
  // Returns once the coordinator knows. `worker` is the victim in a cluster.
  virtual void Terminate(pid_t worker, int signal) = 0;
  // Of the processes that it has started, those whose standard output is a pipe.
  virtual std::vector<pid_t> Printers() const = 0;
  // Whether the job would have a worker left that is not set aside, if it lost one.
  virtual bool HasSpareWorker() = 0;
  // Kills what it has started, and returns when their children have died with them.
  virtual void KillEverything() = 0;
  // After the job has ended.
  virtual void ShutDown() = 0;
};

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_DEPLOYMENT_H_
