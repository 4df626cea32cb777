// The C++ client of a coordinator. control.proto says what each call does, and lists its errors.
//
//   ZEROD_ASSIGN_OR_RETURN(const Endpoint endpoint, EndpointFromEnvironment("head:7070"));
//   ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Connect(endpoint));
//   ZEROD_ASSIGN_OR_RETURN(const v1::Job job, client->Submit(request));
//   ZEROD_ASSIGN_OR_RETURN(const v1::JobStatus end, client->Watch({.job_id = job.id()}, show));

#ifndef ZEROD_CLIENT_CLIENT_H_
#define ZEROD_CLIENT_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "rpc/endpoint.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

struct ClientOptions {
  // For one attempt at a call that the coordinator answers by itself.
  absl::Duration deadline = absl::Seconds(30);
  // For how long a call is retried while the coordinator is down.
  absl::Duration patience = absl::Seconds(10);
  // The same for a watch that has begun: enough for a machine to restart.
  absl::Duration watch_patience = absl::Minutes(10);
  // Called when a watch that has begun breaks, with the cause.
  std::function<void(const absl::Status&)> on_lost;
};

// Thread-safe. A call is repeated only where that is safe, and a stream resumes where it broke. A
// coordinator that stays out of reach is an Unavailable error, and one whose certificate is not
// trusted Unauthenticated. An error from a callback ends its stream, which returns it.
class Client {
 public:
  using Watcher = std::function<absl::Status(const v1::WatchJobResponse&)>;
  using ByteSink = std::function<absl::Status(std::string_view)>;
  using TensorSink = std::function<absl::Status(const v1::TensorInfo&, std::string_view)>;
  using BackupSink = std::function<absl::Status(const v1::BackUpResponse&)>;

  // How far a watch has come.
  struct Place {
    static Place Now(std::string job_id, const v1::JobStatus& status);
    void Advance(const v1::WatchJobResponse& news);

    std::string job_id;
    int64_t after_step = 0;
    int64_t after_event = 0;
  };

  static absl::StatusOr<std::unique_ptr<Client>> Connect(const Endpoint& coordinator,
                                                         ClientOptions options = {});
  virtual ~Client() = default;

  // A request with no request_id gets a random one.
  virtual absl::StatusOr<v1::Job> Submit(v1::SubmitJobRequest request) = 0;
  virtual absl::StatusOr<v1::Job> Get(std::string_view job_id) = 0;
  // The newest, up to `most`, over as many pages as that takes.
  virtual absl::StatusOr<std::vector<v1::Job>> ListJobs(bool only_active, int64_t most) = 0;
  // Passes on each step and event after `start`, and each change of status. Returns the job's final
  // status, which may be a failure.
  virtual absl::StatusOr<v1::JobStatus> Watch(const Place& start, const Watcher& watcher) = 0;

  virtual absl::StatusOr<v1::JobStatus> Save(std::string_view job_id) = 0;
  // With `min_workers` 0, the job's minimum stays.
  virtual absl::StatusOr<v1::JobStatus> Resize(std::string_view job_id, int workers,
                                               int min_workers = 0) = 0;
  virtual absl::StatusOr<v1::JobStatus> Pause(std::string_view job_id) = 0;
  virtual absl::StatusOr<v1::JobStatus> Resume(std::string_view job_id) = 0;
  virtual absl::StatusOr<v1::JobStatus> Cancel(std::string_view job_id) = 0;
  // With no `lr`, back to the schedule. Returns the first step that has the change.
  virtual absl::StatusOr<int64_t> SetLearningRate(std::string_view job_id,
                                                  std::optional<double> lr) = 0;

  virtual absl::StatusOr<std::vector<v1::Checkpoint>> ListCheckpoints(std::string_view job_id) = 0;
  virtual absl::Status DeleteCheckpoint(std::string_view job_id, std::string_view tag) = 0;
  virtual absl::StatusOr<v1::ExportCheckpointResponse> ExportCheckpoint(
      const v1::ExportCheckpointRequest& request) = 0;

  virtual absl::StatusOr<std::vector<v1::Worker>> ListWorkers() = 0;
  virtual absl::Status Drain(std::string_view worker) = 0;

  // Leaves the offset of `request` at the end of what was read.
  virtual absl::Status ReadLog(v1::ReadLogRequest& request, const ByteSink& sink) = 0;
  virtual absl::StatusOr<std::vector<v1::FileInfo>> ListFiles(std::string_view job_id,
                                                              std::string_view path) = 0;
  virtual absl::Status ReadFile(std::string_view job_id, std::string_view path,
                                const ByteSink& sink) = 0;
  // The first call of `sink` has no bytes. The rest have all of the tensor's, or this is an error.
  virtual absl::Status GetParameter(std::string_view job_id, std::string_view name,
                                    const TensorSink& sink) = 0;

  // These are not pure, so that a class of release 0.1 that implements Client still compiles.
  // Like ListJobs(), by state and owner too.
  virtual absl::StatusOr<std::vector<v1::Job>> FindJobs(const v1::ListJobsRequest& filter,
                                                        int64_t most);
  virtual absl::Status Delete(std::string_view job_id, bool files);
  // Returns the user's token.
  virtual absl::StatusOr<std::string> AddUser(std::string_view name, v1::UserRole role);
  virtual absl::Status RemoveUser(std::string_view name);
  virtual absl::StatusOr<std::vector<v1::User>> ListUsers();
  virtual absl::Status BackUp(const BackupSink& sink);

  // For a caller that polls. Cancelled once the client is interrupted.
  virtual absl::Status Sleep(absl::Duration duration) = 0;
  // Ends this client's calls, now and from now on, with Cancelled. The jobs go on.
  virtual void Interrupt() = 0;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_CLIENT_H_
