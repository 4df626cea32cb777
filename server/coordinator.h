// The one door to the cluster: it runs a handler under the lock, and lets its answer out once that
// is durable. It knows no transport.

#ifndef ZEROD_SERVER_COORDINATOR_H_
#define ZEROD_SERVER_COORDINATOR_H_

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/admission.h"
#include "server/cluster.h"
#include "server/commit_queue.h"
#include "server/reply.h"
#include "storage/job_store/job_store.h"

namespace zerod {

// Thread-safe. Each `handler` is one of server/handlers.h.
class Coordinator {
 public:
  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(std::unique_ptr<JobStore> store,
                                                             const ClusterOptions& options);

  // These three never wait for the disk.
  template <typename Request, typename Response>
  void Call(absl::StatusOr<Response> (*handler)(Cluster&, const Request&),
            const std::type_identity_t<Request>& request, Reply<Response> reply,
            const Visit& visit = {}) {
    const absl::MutexLock lock(mutex_);
    const absl::Status allowed = Admit(cluster_, visit, request);
    commits_.Hold(std::move(reply),
                  LaneOf(request))(allowed.ok() ? handler(cluster_, request) : allowed);
  }

  template <typename Request, typename Response>
  void Call(absl::Status (*handler)(Cluster&, const Request&, Reply<Response>),
            const std::type_identity_t<Request>& request, Reply<Response> reply,
            const Visit& visit = {}) {
    const absl::MutexLock lock(mutex_);
    const Reply<Response> held = commits_.Hold(std::move(reply), LaneOf(request));
    absl::Status status = Admit(cluster_, visit, request);
    if (status.ok()) status = handler(cluster_, request, held);
    if (!status.ok()) held(status);
  }

  // An error comes in place of the first message, or of the next after its token is removed.
  template <typename Request, typename Response>
  Stream<Response> Open(absl::StatusOr<Stream<Response>> (*handler)(Cluster&, const Request&),
                        const std::type_identity_t<Request>& request, const Visit& visit = {}) {
    const absl::MutexLock lock(mutex_);
    const absl::Status allowed = Admit(cluster_, visit, request);
    const absl::StatusOr<Stream<Response>> stream =
        allowed.ok() ? handler(cluster_, request) : allowed;
    const auto next = [this, stream, visit](Reply<Response> reply) {
      const absl::MutexLock next_lock(mutex_);
      Reply<Response> held = commits_.Hold(std::move(reply));
      if (!stream.ok()) return held(stream.status());
      stream->next([&cluster = cluster_, visit, held](absl::StatusOr<Response> message) {
        const absl::Status known = CheckStillAllowed(cluster, visit);
        held(known.ok() ? std::move(message) : known);
      });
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
                                       const std::type_identity_t<Request>& request,
                                       const Visit& visit = {}) {
    const absl::MutexLock lock(mutex_);
    const absl::Status allowed = Admit(cluster_, visit, request);
    absl::StatusOr<Response> answer = allowed.ok() ? handler(cluster_, request) : allowed;
    commits_.Flush();
    return answer;
  }

  absl::Status CheckViewer(const Principal& caller);
  void Log(std::string_view line);

  // Waits until every change so far is durable, and the answers that waited for it are out.
  void Flush();
  // Checks the leases. Call it every Lease::interval().
  void Tick();

  // For steps and events, with no lock. It has only what is durable.
  const JobStore& store() const { return *store_; }

 private:
  Coordinator(std::unique_ptr<JobStore> store, const ClusterOptions& options);

  // See Outbox.
  template <typename Request>
  static std::string LaneOf(const Request& request) {
    if constexpr (requires { request.rank().job_id(); }) return request.rank().job_id();
    if constexpr (requires { request.reports(); })
      return request.reports().empty() ? "" : LaneOf(request.reports(0));
    return "";
  }

  const std::unique_ptr<JobStore> store_;
  absl::Mutex mutex_;
  CommitQueue commits_ ABSL_GUARDED_BY(mutex_);
  Cluster cluster_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_SERVER_COORDINATOR_H_
