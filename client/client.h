// The C++ client of a coordinator. control.proto lists each call's errors.

#ifndef ZEROD_CLIENT_CLIENT_H_
#define ZEROD_CLIENT_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/endpoint.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

// Thread-safe. A coordinator that cannot be reached is an Unavailable error, and one that does not
// answer DeadlineExceeded.
class Client {
 public:
  // An error ends the watch, which returns it.
  using Watcher = std::function<absl::Status(const v1::WatchJobResponse&)>;
  struct Place {
    std::string job_id;
    int64_t after_step = 0;
    int64_t after_event = 0;
  };

  static absl::StatusOr<std::unique_ptr<Client>> Connect(const Endpoint& coordinator);
  virtual ~Client() = default;

  virtual absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request) = 0;
  virtual absl::StatusOr<v1::Job> Get(std::string_view job_id) = 0;
  virtual absl::StatusOr<v1::JobStatus> Save(std::string_view job_id) = 0;
  virtual absl::StatusOr<v1::JobStatus> Resize(std::string_view job_id, int workers) = 0;
  virtual absl::StatusOr<v1::JobStatus> Pause(std::string_view job_id) = 0;
  // Passes on every step and event after `place` and each change of status, and returns the job's
  // final status, which may be a failure.
  virtual absl::StatusOr<v1::JobStatus> Watch(const Place& place, const Watcher& watcher) = 0;

  // Ends this client's calls, now and from now on, with Cancelled. The jobs go on.
  virtual void Interrupt() = 0;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_CLIENT_H_
