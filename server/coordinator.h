// The one door to the cluster: it runs a handler under the lock, and lets its answer out once that
// is durable. It knows no transport.

#ifndef ZEROD_SERVER_COORDINATOR_H_
#define ZEROD_SERVER_COORDINATOR_H_

#include <memory>
#include <type_traits>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/lease.h"
#include "server/cluster.h"
#include "server/commit_queue.h"
#include "server/jobs/limits.h"
#include "server/reply.h"
#include "storage/job_store/job_store.h"

namespace zerod {

// Thread-safe. Each `handler` is one of server/handlers.h.
class Coordinator {
 public:
  // `max_queue` limits the jobs that have not ended.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(std::unique_ptr<JobStore> store,
                                                             Lease lease,
                                                             int max_queue = kDefaultMaxQueue);

  // These three never wait for the disk.
  template <typename Request, typename Response>
  void Call(absl::StatusOr<Response> (*handler)(Cluster&, const Request&),
            const std::type_identity_t<Request>& request, Reply<Response> reply) {
    const absl::MutexLock lock(mutex_);
    commits_.Hold(std::move(reply))(handler(cluster_, request));
  }

  template <typename Request, typename Response>
  void Call(absl::Status (*handler)(Cluster&, const Request&, Reply<Response>),
            const std::type_identity_t<Request>& request, Reply<Response> reply) {
    const absl::MutexLock lock(mutex_);
    const Reply<Response> held = commits_.Hold(std::move(reply));
    if (const absl::Status status = handler(cluster_, request, held); !status.ok()) held(status);
  }

  // An error comes in place of the first message.
  template <typename Request, typename Response>
  Stream<Response> Open(absl::StatusOr<Stream<Response>> (*handler)(Cluster&, const Request&),
                        const std::type_identity_t<Request>& request) {
    const absl::MutexLock lock(mutex_);
    const absl::StatusOr<Stream<Response>> stream = handler(cluster_, request);
    const auto next = [this, stream](Reply<Response> reply) {
      const absl::MutexLock next_lock(mutex_);
      Reply<Response> held = commits_.Hold(std::move(reply));
      stream.ok() ? stream->next(std::move(held)) : held(stream.status());
    };
    const auto close = [this, stream] {
      const absl::MutexLock close_lock(mutex_);
      if (stream.ok()) stream->close();
    };
    return {next, close};
  }

  // For a caller with a thread to spare.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallAndWait(absl::StatusOr<Response> (*handler)(Cluster&,
                                                                           const Request&),
                                       const std::type_identity_t<Request>& request) {
    const absl::MutexLock lock(mutex_);
    absl::StatusOr<Response> answer = handler(cluster_, request);
    commits_.Flush();
    return answer;
  }

  // Waits until every change so far is durable, and the answers that waited for it are out.
  void Flush();
  // Checks the leases. Call it every Lease::interval().
  void Tick();

  // For steps and events, with no lock. It has only what is durable.
  const JobStore& store() const { return *store_; }

 private:
  Coordinator(std::unique_ptr<JobStore> store, Lease lease, int max_queue);

  const std::unique_ptr<JobStore> store_;
  absl::Mutex mutex_;
  CommitQueue commits_ ABSL_GUARDED_BY(mutex_);
  Cluster cluster_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_SERVER_COORDINATOR_H_
