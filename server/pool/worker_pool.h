// The connected workers: their leases, what each should be doing, and telling them so.

#ifndef ZEROD_SERVER_POOL_WORKER_POOL_H_
#define ZEROD_SERVER_POOL_WORKER_POOL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/commit_queue.h"
#include "server/jobs/job_table.h"
#include "server/jobs/needs.h"
#include "server/pool/standings.h"
#include "server/reply.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// A worker's registration. Its stream may keep it after the worker has left the pool.
class WorkerSession {
 public:
  explicit WorkerSession(const v1::RegisterWorkerRequest& request)
      : id_(request.worker()), info_(request.info()), offer_(OfferOf(info_)) {}

  const v1::WorkerId& id() const { return id_; }
  const v1::WorkerInfo& info() const { return info_; }
  const std::string& offer() const { return offer_; }
  double join_time() const { return join_time_; }
  bool connected() const { return end_.ok(); }
  bool retiring() const { return retiring_; }
  const std::map<uint64_t, v1::Task>& tasks() const { return tasks_; }
  // Whether it is at work on a preparation. It does one at a time, besides those that only wait.
  bool preparing() const;

 private:
  friend class WorkerPool;

  const v1::WorkerId id_;
  const v1::WorkerInfo info_;
  const std::string offer_;
  const double join_time_ = WallTime();
  absl::Duration silence_;
  bool retiring_ = false;
  std::map<uint64_t, v1::Task> tasks_;
  std::set<uint64_t> waiting_tasks_;
  std::vector<v1::ReplicaLease> replicas_;
  bool serves_replica_ = false;  // A running job has no newer one than that which it holds.
  bool has_news_ = true;         // What it should run may differ from `sent_`.
  std::optional<std::string> sent_;
  Reply<v1::RegisterWorkerResponse> waiting_;
  absl::Status end_;
};

// A worker hears of a change at the next Announce(), so it never acts on half of one.
class WorkerPool {
 public:
  // A rank of a running job.
  struct Member {
    JobEntry* job = nullptr;
    int rank = 0;
  };
  // Workers that no job's needs tell apart.
  struct Kind {
    v1::WorkerInfo info;
    int workers = 0;
  };
  // Puts worker-2 before worker-10, so that a worker's number is its rank.
  struct NameOrder {
    bool operator()(const std::string& a, const std::string& b) const {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    }
  };
  using Sessions = std::map<std::string, std::shared_ptr<WorkerSession>, NameOrder>;

  WorkerPool(CommitQueue& commits, Lease lease)
      : commits_(commits), lease_(lease), standings_(lease) {}

  // A worker that connects again replaces its own session.
  absl::StatusOr<std::shared_ptr<WorkerSession>> Add(const v1::RegisterWorkerRequest& request);
  // Ends its stream with `end`. `session` may be gone afterwards.
  void Remove(WorkerSession& session, absl::Status end);
  // It gets no new work, and leaves once it has none.
  void Retire(WorkerSession& session);

  const Sessions& sessions() const { return sessions_; }
  // The workers by WorkerSession::offer(), and a number that changes when a kind comes or goes.
  const std::map<std::string, Kind>& kinds() const { return kinds_; }
  int64_t kinds_version() const { return kinds_version_; }
  Standings& standings() { return standings_; }
  const Standings& standings() const { return standings_; }
  absl::StatusOr<WorkerSession*> Find(const v1::WorkerId& worker) const;
  absl::StatusOr<WorkerSession*> Find(const std::string& name) const;
  // Of the workers that can do a task, the least busy with the fewest faults. Null if there is
  // none.
  const WorkerSession* Choose(const Needs& needs, const Refusals& refusals,
                              bool to_prepare = false) const;

  void Heartbeat(WorkerSession& session) { session.silence_ = absl::ZeroDuration(); }
  // Counts `listened` against every lease, and returns the workers whose lease has run out.
  std::vector<std::shared_ptr<WorkerSession>> Tick(absl::Duration listened);
  // Whether half of its lease has run out.
  bool IsFading(const v1::WorkerId& worker) const;

  // Call it when the job's state has changed.
  void UpdateMembers(JobEntry& job);
  // The rank that belongs to that name, whether its worker is connected, away or was restarted.
  std::optional<Member> MemberNamed(const std::string& name) const;
  // The rank that this very process runs.
  std::optional<Member> MemberOf(const WorkerSession& session) const;
  // Those that stay, and have no job.
  const std::vector<std::string>& free_workers() const;

  // Has each worker keep the replicas of these jobs, and no others.
  void LeaseReplicas(std::span<JobEntry* const> jobs);

  // These do nothing for a worker that is not connected.
  void GiveTask(const v1::WorkerId& worker, const v1::Task& task);
  void WithdrawTask(const v1::WorkerId& worker, uint64_t task_id);
  void SetTaskWaits(const v1::WorkerId& worker, uint64_t task_id, bool waits);

  // The worker's stream is ready for its next message.
  void Next(WorkerSession& session, Reply<v1::RegisterWorkerResponse> reply);
  // Tells each worker what has changed for it, and lets the retiring ones go that are idle.
  void Announce();

 private:
  WorkerSession* Connected(const v1::WorkerId& worker) const;
  void Tell(WorkerSession& session);

  CommitQueue& commits_;
  const Lease lease_;
  Sessions sessions_;
  std::map<std::string, Kind> kinds_;
  int64_t kinds_version_ = 0;
  Standings standings_;
  std::map<std::string, Member> members_;  // By the worker's name.
  // A cache, since every status has them.
  mutable std::optional<std::vector<std::string>> free_workers_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_POOL_WORKER_POOL_H_
