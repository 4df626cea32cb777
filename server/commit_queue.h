// Group commit: one sync for all the writes that arrived during the sync before it.

#ifndef ZEROD_SERVER_COMMIT_QUEUE_H_
#define ZEROD_SERVER_COMMIT_QUEUE_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/outbox.h"
#include "server/reply.h"
#include "storage/job_store/job_store.h"

namespace zerod {

// A change is applied in memory at once, and queued here. Whatever could reveal it outside the
// process is held back until it is durable: every reply and every line of the log.
//
// A failed write ends the process. Nobody has heard of that group or of a later one, so the last
// synced state stays in force.
//
// Each method needs `mutex` held. The writer takes it to close a group, so the writes of one call
// stay together, and releases it for the sync.
class CommitQueue {
 public:
  CommitQueue(JobStore& store, absl::Mutex& mutex);
  // Writes what is left. `mutex` must be free.
  ~CommitQueue();

  void Add(JobWrite write) { open_.writes.push_back(std::move(write)); }

  // The group of the latest write, and the last one that the store has.
  int64_t latest_group() const { return groups_closed_ + (open_.writes.empty() ? 0 : 1); }
  int64_t durable_group() const { return groups_closed_ - (syncing_.writes.empty() ? 0 : 1); }
  const JobStore& store() const { return store_; }

  // Returns a Reply that passes its answer on once all the writes before that answer are durable.
  // `lane` is as in Outbox.
  template <typename Response>
  Reply<Response> Hold(Reply<Response> reply, std::string lane = "") {
    return
        [this, lane = std::move(lane), reply = std::move(reply)](absl::StatusOr<Response> answer) {
          if (Group* const group = Newest()) {
            group->replies.emplace_back(
                lane, [reply, answer = std::move(answer)]() mutable { reply(std::move(answer)); });
          } else {
            reply(std::move(answer));
          }
        };
  }
  // Prints to stderr with the time, on the same terms.
  void Log(std::string_view line);
  // Waits, with `mutex` released, until the writes so far are durable and their replies are out.
  void Flush();

  // As in JobStore, with the queued writes.
  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(std::string_view job_id, int64_t after_step,
                                                        size_t limit) const;
  absl::StatusOr<std::vector<v1::JobEvent>> ReadEvents(std::string_view job_id, int64_t after_event,
                                                       size_t limit) const;

 private:
  struct Group {
    std::vector<JobWrite> writes;
    std::string log;
    Outbox::Replies replies;
  };

  // The group with the latest write. Null if that is durable.
  Group* Newest();
  std::vector<const JobChange*> QueuedChanges(std::string_view job_id) const;
  // Waits for writes, and makes them `syncing_`. Returns false when it is time to stop.
  bool CloseGroup();
  void WriteGroups();

  JobStore& store_;
  absl::Mutex& mutex_;
  Group open_;
  Group syncing_;  // The writer reads its `writes` without the lock.
  int64_t groups_closed_ = 0;
  std::set<int64_t> unanswered_;  // The closed groups whose replies are not all out.
  bool stopping_ = false;
  Outbox outbox_;
  std::thread writer_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_COMMIT_QUEUE_H_
