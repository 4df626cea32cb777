// A coordinator and its workers, as child processes on loopback, kept alive for one job.

#ifndef ZEROD_CLIENT_LOCAL_LOCAL_CLUSTER_H_
#define ZEROD_CLIENT_LOCAL_LOCAL_CLUSTER_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "host/subprocess.h"
#include "rpc/endpoint.h"
#include "rpc/lease.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// It replaces a process that dies or stays stopped, but not a worker that is drained or gets
// SIGTERM, and starts and retires workers when the job is resized.
class LocalCluster {
 public:
  struct Options {
    std::filesystem::path store;
    std::filesystem::path logs;
    int workers = 1;
    int gpus = 0;  // The workers take them in turn. 0: they compute on CPUs.
    std::string rank_program;
    bool registered = false;  // Whether the job's model is one that the program has registered.
    bool runs_scripts = false;
    Lease lease;
    // These are called on the cluster's own thread.
    std::function<void(const std::string&)> on_note;
    std::function<void()> on_deserted;  // The job waits for workers, and none will come.
    std::function<void(const absl::Status&)> on_failure;  // A process cannot be kept alive.
  };

  // Returns once the coordinator listens.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(Options options);
  // Returns once every process has ended, the ranks too.
  ~LocalCluster();

  const Endpoint& endpoint() const { return endpoint_; }
  // The coordinator's page, and a token that can do nothing but view. A restart keeps both.
  std::string page_url() const { return "http://" + page_address_ + "/"; }
  const std::string& viewer_token() const { return viewer_token_; }

  // Takes each new status of the job.
  void Follow(const v1::JobStatus& status);

 private:
  struct Child {
    std::unique_ptr<Subprocess> process;  // Null for a worker that has left.
    absl::Duration stopped;               // For how long it has been seen suspended.
    int deaths = 0;                       // Since the job last made a step.
    std::optional<Instant> rests_until;   // Of a worker that keeps dying.
    bool frozen = false;
    bool retired = false;

    bool live() const { return process && !retired; }
  };

  struct Addresses {
    std::string calls;
    std::string page;
  };

  explicit LocalCluster(Options options) : options_(std::move(options)) {}

  absl::Status Launch(Child& child, const std::string& name, std::vector<std::string> argv,
                      std::vector<int> ignored_signals);
  absl::StatusOr<Addresses> StartServer(const Addresses& wanted);
  absl::Status StartWorker(const std::string& name);

  void Supervise();
  absl::Status ReplaceTheDead(const v1::JobStatus& job);
  absl::Status Mourn(Child& child, const std::string& name, const ExitStatus& exit) const;
  void KillIfFrozen(Child& child, absl::Duration passed, bool given_up) const;
  absl::Status MeetSize(const v1::JobStatus& status);
  int LiveWorkers() const;
  bool IsDeserted(const v1::JobStatus& status) const;

  const Options options_;
  Endpoint endpoint_;
  std::string page_address_;
  std::string viewer_token_;
  absl::Mutex mutex_;
  v1::JobStatus status_ ABSL_GUARDED_BY(mutex_);
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // While `supervisor_` runs, only it touches these.
  Child server_;
  std::map<std::string, Child> workers_;
  int64_t resizes_met_ = 0;
  std::thread supervisor_;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_LOCAL_LOCAL_CLUSTER_H_
