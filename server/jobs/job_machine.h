// One job's life as a pure state machine: no clock, disk, thread or network.
//
//   QUEUED --Start--> RUNNING --> SUCCEEDED or FAILED       Cancel: from any of the others
//     ^                ^   |  a fault, or a planned stop: roll back to a replica or checkpoint
//     |            Start   v
//     |             RECOVERING or PAUSED
//     '----------------Resume-------'       A job that yields all its workers is QUEUED again.
//
// A job that came as a request stays QUEUED until a worker has prepared it. A script has no
// checkpoint here to roll back to: it is started anew, and says at which step it goes on.

#ifndef ZEROD_SERVER_JOBS_JOB_MACHINE_H_
#define ZEROD_SERVER_JOBS_JOB_MACHINE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "core/replica_plan.h"
#include "core/step_rule.h"
#include "rpc/job_status.h"
#include "rpc/lease.h"
#include "server/jobs/lr_journal.h"
#include "server/jobs/pace.h"
#include "server/jobs/scheduler.h"
#include "storage/job_store/job_change.h"
#include "zerod/v1/records.pb.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// An event may return a change. The caller stores it and calls Commit(), which alone alters job().
// All else in here can be lost in a restart: the ranks' repeated calls bring it back.
//
// The protos list each event's errors.
class JobMachine {
 public:
  using Outcome = std::optional<JobChange>;

  // The job fails on so many faults at one step, or on so many with no checkpoint between them.
  static constexpr int kMaxAttempts = 3;
  static constexpr int kMaxFaultsBetweenCheckpoints = 10;

  // The workers, as they bear on this job.
  struct Pool {
    int free = 0;  // That are set aside for it.
    int retiring_members = 0;
    int surplus = 0;  // Of its members, for other jobs. If that is all, it returns to the queue.
    // The id and the owner of one of those, if it is more urgent.
    std::string yields_to;
    std::string yields_to_owner;

    bool operator==(const Pool&) const = default;
  };

  // A job with no state is new: it is checked, and queued at its newest checkpoint. A stored one
  // goes on in its generation, with fresh leases.
  static absl::StatusOr<JobMachine> Create(v1::Job job, Lease lease, Instant now);

  const v1::Job& job() const { return job_; }
  const v1::JobStatus& status() const { return job_.status(); }
  bool queued() const { return status().state() == v1::JOB_STATE_QUEUED; }
  bool running() const { return status().state() == v1::JOB_STATE_RUNNING; }
  bool recovering() const { return status().state() == v1::JOB_STATE_RECOVERING; }
  bool ended() const { return HasEnded(status().state()); }
  bool prepared() const { return job_.has_spec() || !job_.has_request(); }
  bool is_script() const { return job_.spec().has_script() || job_.request().has_script(); }
  int64_t step() const { return status().step_state().step(); }
  v1::Assignment AssignmentFor(int rank) const;
  static std::string LogFile(int rank);  // In the job's out_dir.

  // Whether `id` is a rank of the job's latest generation, and whether that is still running.
  absl::Status CheckCurrent(const v1::RankId& id) const;
  absl::Status CheckRunning(const v1::RankId& id) const;

  // Preparing a request, in job_machine_prepare.cc.
  v1::JobRequest FullRequest() const;  // With both numbers of workers.
  JobChange BeginPreparing(const v1::WorkerId& worker, uint64_t task_id) const;
  JobChange StopPreparing() const;
  JobChange PreparerLost(std::string_view cause) const;
  // `device` is the preparer's.
  JobChange Prepared(const v1::PreparedJob& result, std::string_view device) const;
  // A job from a backup, as it was submitted: what is in its folder by now is unknown.
  static v1::Job Unprepared(v1::Job job);

  // Steps, in job_machine.cc.
  // Forms a generation of these workers, in rank order. With no `hosts`, they share one.
  JobChange Start(std::span<const v1::WorkerId> workers,
                  std::span<const std::string> hosts = {}) const;
  absl::StatusOr<v1::JoinGenerationResponse> Join(const v1::RankId& id, Instant now);
  absl::Status Heartbeat(const v1::RankId& id, const v1::HeartbeatRequest& beat = {});
  absl::StatusOr<Outcome> BeginTraining(const v1::BeginTrainingRequest& request) const;
  absl::StatusOr<Outcome> Report(const v1::RankId& id, StepReport report, Instant now,
                                 const v1::RankUsage& usage = {},
                                 std::optional<v1::ReplicaOffer> offer = {});
  absl::StatusOr<Outcome> Evaluated(const v1::RankId& id, const v1::Evaluation& evaluation) const;
  absl::StatusOr<Outcome> Finish(const v1::FinishRankRequest& request);
  void Commit(const JobChange& change, Instant now);

  // What people request, in job_machine_requests.cc.
  absl::StatusOr<Outcome> Save() const;
  absl::StatusOr<Outcome> Resize(int workers, int min_workers = 0) const;
  absl::StatusOr<Outcome> Pause() const;
  absl::StatusOr<Outcome> Resume() const;
  absl::StatusOr<Outcome> Cancel() const;
  absl::StatusOr<Outcome> SetLearningRate(LrJournal::Value lr) const;
  // Adds an event for the timeline alone.
  void Note(JobChange& change, v1::JobEventKind kind, std::string_view message) const {
    AddEvent(change, kind, step(), message);
  }
  // Goes out with the next decision, unless the generation ends first.
  absl::Status RequestParameter(uint64_t task_id, std::string_view name);
  void WithdrawParameter(uint64_t task_id);
  // Whether the job would start from that checkpoint, or roll back to it.
  bool DependsOn(std::string_view checkpoint) const;
  Outcome CheckpointDeleted(std::string_view path) const;

  // Its workers, and the instructions to save and stop, in job_machine_instructions.cc.
  // Leaves `usable` empty. Only for a job that is queued, recovering or running.
  Claim ClaimOnPool(int retiring_members) const;
  void SetPool(const Pool& pool);
  // How many of the free workers to Start() on now. 0: wait.
  int WorkersToStart() const;
  // `record` is the stored one of the step that was saved.
  absl::StatusOr<Outcome> Saved(const v1::RankId& id, const v1::StepRecord& record,
                                std::string_view path) const;
  absl::StatusOr<Outcome> SaveFailed(const v1::RankId& id, const v1::StepRecord& record,
                                     std::string_view message) const;
  // Neither the last step's checkpoint nor the result could be written. The ranks try both again.
  absl::StatusOr<Outcome> ResultFailed(const v1::RankId& id, std::string_view message) const;
  // The rank waits for as long as status().stop_step() is `step`.
  absl::StatusOr<Outcome> Leave(const v1::RankId& id, int64_t step);

  // Replicas, in job_machine_replicas.cc.
  bool replicates() const { return replicate_every_ != kReplicateOff; }
  // `record` is the stored one of the step. The rank waits until status().replicated_step() is
  // that.
  absl::StatusOr<Outcome> Replicated(const v1::ReportReplicaRequest& request,
                                     const v1::StepRecord& record);
  // A worker has left the pool, or has come back as another process. `how` is as in WorkerLost().
  Outcome HolderLost(const v1::WorkerId& worker, std::string_view how) const;
  // Those that a fault would repeat.
  int64_t StepsAtRisk() const;

  // Faults, in job_machine_faults.cc.
  absl::StatusOr<Outcome> Fail(const v1::RankId& id, const absl::Status& cause);
  absl::StatusOr<Outcome> RankExited(const v1::RankId& id, std::string_view how);
  // The rank's worker cannot serve this job, which is no fault of the job's.
  absl::StatusOr<Outcome> Declined(const v1::RankId& id, std::string_view how) const;
  // `how` continues a sentence that begins with the worker's name. If the rank never joined, the
  // loss does not count as an attempt, nor as a fault if it may be part of an `earlier_loss`.
  Outcome WorkerLost(int rank, std::string_view how, bool earlier_loss = false) const;
  // In place of a change that has a culprit: a recovery that counts towards neither limit.
  JobChange Excuse(std::string_view cause) const;
  // Counts `listened` against every lease and every wait.
  Outcome Tick(absl::Duration listened);
  JobChange Failure(absl::StatusCode code, std::string_view reason) const;

  const Pace& pace() const { return pace_; }
  // Whether no rank has got any further for much longer than a step takes.
  bool StandsStill() const;
  // The rank at which the step has stalled, or else one that is steadily slow. `what` is a
  // sentence.
  std::optional<Pace::Straggler> Straggler() const;

 private:
  struct Rank {
    enum class Phase { kStarting, kTraining, kFinished, kLostPeer };

    Phase phase = Phase::kStarting;
    absl::Duration silence;
    std::optional<StepReport> report;       // Of the next step.
    std::optional<v1::ReplicaOffer> offer;  // That came with it.
    v1::ReportReplicaRequest copy;          // Its latest.
    bool replaceable = false;               // As in its latest heartbeat.
    int64_t left_at = 0;                    // The step of the latest stop that it has obeyed.
    int64_t peak_rss_bytes = 0;

    bool done() const { return phase == Phase::kFinished || phase == Phase::kLostPeer; }
  };

  // The first report of a lost peer: the fault's cause only if no better one arrives.
  struct PeerLoss {
    int rank = 0;
    std::string message;
    absl::Duration waited;
  };

  JobMachine() = default;

  void ReadDescription();
  static v1::JobEvent& AddEvent(JobChange& change, v1::JobEventKind kind, int64_t step,
                                std::string_view message);
  JobChange Decide(Instant now) const;
  static void ResetToNewest(const TrainConfig& config, const v1::Checkpoints& checkpoints,
                            v1::JobStatus& status);
  JobChange End(v1::JobState state, v1::JobEventKind kind, std::string_view message) const;
  std::string CheckpointRoot() const { return job_.spec().out_dir() + "/checkpoints"; }
  std::string LogPath(int rank) const;
  bool AllRanks(Rank::Phase phase) const;

  void AddInstructions(JobChange& change, Instant now) const;
  bool WantsOtherWorkers() const;
  bool YieldsAll() const;
  JobChange Stop() const;
  bool LastSaveHasFailed() const;
  absl::Status Refuse(std::string_view why) const;
  absl::Status CheckStepsAreLeft() const;
  absl::Status CheckCanBeSteered() const;
  static void EnterPause(JobChange& change);
  absl::StatusOr<Outcome> Settle(const v1::RankId& id, const v1::StepRecord& record) const;

  // What all ranks offer. It notes an obstacle in `change`.
  std::optional<v1::ReplicaOffer> CommonOffer(JobChange& change) const;
  static bool IsWhole(const v1::Replica& replica);

  // Ends the generation, at the job's replica or else at its newest checkpoint. `change` may have
  // dropped either.
  JobChange RollBack(std::string_view cause) const { return RollBack(cause, {.status = status()}); }
  JobChange RollBack(std::string_view cause, JobChange change) const;
  void VoidSteps(std::string cause, JobChange& change) const;
  JobChange Fault(absl::StatusCode code, std::string_view cause,
                  bool counts_as_attempt = true) const;
  JobChange RankFault(int rank, absl::StatusCode code, std::string_view what) const;
  JobChange DropDamaged(std::string_view cause) const;
  JobChange PeerLossFault() const;
  bool Stalled() const;
  Outcome OnStall() const;
  std::string Blame(int rank, std::string_view what) const;

  v1::Job job_;
  TrainConfig config_;
  LrJournal lr_journal_;                     // The status's, parsed.
  int64_t replicate_every_ = kReplicateOff;  // These two are from the spec's description.
  absl::Duration stall_limit_;
  Lease lease_;
  std::vector<Rank> ranks_;
  size_t reports_ = 0;
  size_t copies_ = 0;  // Reports of the replica that is being made.
  Instant step_began_;
  Instant last_save_;
  v1::FinishRankRequest first_finish_;  // Rank 0's.
  std::optional<PeerLoss> peer_loss_;
  std::vector<v1::ParameterOrder> parameters_;
  Pace pace_;
  bool stall_reported_ = false;  // Of the step that is under way.
  Pool pool_;
  absl::Duration state_steady_;  // Since the state last changed.
  absl::Duration pool_steady_;   // Since the pool or the generation last changed.
  absl::Duration stop_pause_;    // What is left of Lease::stop_retry().
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_JOB_MACHINE_H_
