// Joins the jobs' state machines, the store and the pool of workers. It knows no transport.

#ifndef ZEROD_SERVER_COORDINATOR_H_
#define ZEROD_SERVER_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/job_machine.h"
#include "server/lease.h"
#include "storage/job_store.h"
#include "zerod/v1/control.pb.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// Called exactly once, at once or later, with the coordinator's lock held: it must not block or
// call back in. So a call that waits takes no thread.
template <typename Response>
using Reply = std::function<void(absl::StatusOr<Response>)>;

// The protos describe each call. Thread-safe.
class Coordinator {
 public:
  // A stream's place. Only the coordinator touches the fields.
  struct Watch {
    std::string job_id;
    int64_t after_step = 0;
    int64_t after_event = 0;
    std::optional<std::string> sent_status;
    bool closed = false;
  };
  struct Session {
    v1::WorkerId worker;
    absl::Duration silence;
    bool retiring = false;
    std::optional<std::string> sent_assignment;
    Reply<v1::RegisterWorkerResponse> waiting;
    absl::Status end;  // OK while the worker is in the pool.
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(std::unique_ptr<JobStore> store,
                                                             Lease lease);

  absl::StatusOr<v1::SubmitJobResponse> SubmitJob(const v1::SubmitJobRequest& request);
  absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request);
  absl::StatusOr<v1::SaveJobResponse> SaveJob(const v1::SaveJobRequest& request);
  absl::StatusOr<v1::ResizeJobResponse> ResizeJob(const v1::ResizeJobRequest& request);
  absl::StatusOr<v1::PauseJobResponse> PauseJob(const v1::PauseJobRequest& request);
  absl::StatusOr<v1::RetireWorkerResponse> RetireWorker(const v1::RetireWorkerRequest& request);
  absl::StatusOr<v1::HeartbeatResponse> Heartbeat(const v1::HeartbeatRequest& request);
  absl::StatusOr<v1::ReportRankExitResponse> ReportRankExit(
      const v1::ReportRankExitRequest& request);
  absl::StatusOr<v1::JoinGenerationResponse> JoinGeneration(
      const v1::JoinGenerationRequest& request);
  absl::StatusOr<v1::StoreSetResponse> StoreSet(const v1::StoreSetRequest& request);
  absl::StatusOr<v1::CommitCheckpointResponse> CommitCheckpoint(
      const v1::CommitCheckpointRequest& request);
  absl::StatusOr<v1::ReportSaveFailureResponse> ReportSaveFailure(
      const v1::ReportSaveFailureRequest& request);
  absl::StatusOr<v1::FailRankResponse> FailRank(const v1::FailRankRequest& request);

  // These wait. After an error, `reply` is not called.
  absl::Status StoreGet(const v1::StoreGetRequest& request, Reply<v1::StoreGetResponse> reply);
  absl::Status ReportStep(const v1::ReportStepRequest& request,
                          Reply<v1::ReportStepResponse> reply);
  absl::Status LeaveGeneration(const v1::LeaveGenerationRequest& request,
                               Reply<v1::LeaveGenerationResponse> reply);
  absl::Status FinishRank(const v1::FinishRankRequest& request,
                          Reply<v1::FinishRankResponse> reply);

  // Streams: Open() once, Next() for each message, one at a time, and Close() any number of times.
  // An OK end shows as the error EndOfStream().
  absl::StatusOr<std::shared_ptr<Watch>> Open(const v1::WatchJobRequest& request);
  void Next(const std::shared_ptr<Watch>& watch, Reply<v1::WatchJobResponse> reply);
  void Close(Watch& watch);
  absl::StatusOr<std::shared_ptr<Session>> Open(const v1::RegisterWorkerRequest& request);
  void Next(const std::shared_ptr<Session>& session, Reply<v1::RegisterWorkerResponse> reply);
  void Close(Session& session);
  static absl::Status EndOfStream() { return absl::OutOfRangeError("the stream has ended"); }

  // For steps and events, from any thread.
  const JobStore& store() const ABSL_NO_THREAD_SAFETY_ANALYSIS { return *store_; }

  // Checks the leases. Call it every Lease::interval().
  void Tick();

 private:
  struct Entry {
    JobMachine machine;
    std::map<std::string, std::string> rendezvous;
    v1::StepRecord last_step;  // Spares the ranks that wait for it a read each.
    // Each tries to answer a waiting call, and returns whether it did.
    std::vector<std::function<bool()>> waiters;
  };
  struct Seat {
    Entry* entry = nullptr;
    int rank = 0;
  };
  // Puts worker-2 before worker-10, so that a worker's number is its rank.
  struct NameOrder {
    bool operator()(const std::string& a, const std::string& b) const {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    }
  };

  Coordinator(std::unique_ptr<JobStore> store, Lease lease);
  static Instant Now();
  static void DieUnlessStored(const absl::Status& status);

  // Jobs, in coordinator.cc.
  Entry& Add(JobMachine machine) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Entry*> Find(const std::string& job_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::Job Describe(const Entry& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  template <typename Response>
  absl::StatusOr<Response> Wish(
      const std::string& job_id,
      const std::function<absl::StatusOr<JobMachine::Outcome>(const JobMachine&)>& wish);
  void Apply(Entry& entry, const JobMachine::Outcome& outcome, Instant now = Now())
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Commit(Entry& entry, const JobChange& change, Instant now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<absl::StatusOr<v1::WatchJobResponse>> News(const Entry& entry, Watch& watch) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static void Wait(Entry& entry, std::function<bool()> waiter);
  static void Wake(Entry& entry);

  // Ranks, in coordinator_ranks.cc.
  absl::StatusOr<v1::StepRecord> StoredStep(const Entry& entry, const v1::RankId& id,
                                            int64_t step) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Workers, in coordinator_pool.cc.
  v1::JobStatus StatusOf(const Entry& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Schedule() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ShowPool(Entry& entry, int free) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Session*> FindSession(const v1::WorkerId& worker)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SeatMembers(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<v1::WorkerId> FreeWorkers() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendAssignment(Session& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndSession(Session& session, absl::Status end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(Session& session, absl::StatusCode code, std::string_view how)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Lease lease_;
  absl::Mutex mutex_;
  const std::unique_ptr<JobStore> store_ ABSL_PT_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Entry>> jobs_ ABSL_GUARDED_BY(mutex_);  // In order of submission.
  std::map<std::string, Entry*> jobs_by_id_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<Session>, NameOrder> sessions_ ABSL_GUARDED_BY(mutex_);
  // The members of the running jobs, by name.
  std::map<std::string, Seat> seats_ ABSL_GUARDED_BY(mutex_);
  Instant last_tick_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_SERVER_COORDINATOR_H_
