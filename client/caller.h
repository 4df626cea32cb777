// How the client makes calls: deadlines, repeats and interruption.

#ifndef ZEROD_CLIENT_CALLER_H_
#define ZEROD_CLIENT_CALLER_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "rpc/rpc.h"

namespace zerod {

// Thread-safe.
class Caller {
 public:
  struct Outcome {
    absl::Status status;
    bool final = false;     // Whatever the status, there is to be no repeat.
    bool advanced = false;  // Something arrived, so the patience begins anew.
  };

  Caller(Connection connection, std::string address)
      : connection_(std::move(connection)), address_(std::move(address)) {}

  // Repeats `attempt` until the coordinator has answered, or has been away for `patience`. Each
  // gets a context that lasts `deadline`.
  absl::Status CallWithRetries(absl::Duration deadline, absl::Duration patience,
                               absl::FunctionRef<Outcome(grpc::ClientContext&)> attempt);

  absl::Status Sleep(absl::Duration duration);
  void Interrupt();

 private:
  std::shared_ptr<grpc::ClientContext> NewContext(absl::Duration deadline);

  const Connection connection_;
  const std::string address_;
  absl::Mutex mutex_;
  bool interrupted_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::weak_ptr<grpc::ClientContext>> calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_CALLER_H_
