// A rank's calls to the coordinator. No gRPC type shows here, so LibTorch code can include it.
//
// A rank's life:
//
//   check with its peers that all see one `checkpoint_root`; if not, Fail(InvalidArgument)
//   load `replica` or else `resume_from`, if there is one; if it is damaged or missing,
//   Fail(DataLoss) for each step after `state.step`, up to `job.steps` (there may be none):
//     ReportStep(), apply the decision, and follow instructions()
//   write the result, and Finish()
//
// Every call waits for a coordinator that is down, and outlasts its restart. Aborted means that
// the generation is over. The process is then about to be ended, and must write nothing more.

#ifndef ZEROD_WORKER_RANK_LINK_COORDINATOR_LINK_H_
#define ZEROD_WORKER_RANK_LINK_COORDINATOR_LINK_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/best_choice.h"
#include "core/job_description.h"
#include "core/job_spec.h"
#include "core/step_rule.h"
#include "storage/files.h"

namespace zerod {

// See ReplicaShard in records.proto.
struct ReplicaShard {
  std::string store;
  std::string host;
  int partner = 0;
  int64_t bytes = 0;
  bool worker_lost = false;
};

struct Replica {
  int64_t generation = 0;
  std::vector<ReplicaShard> shards;
};

struct RankAssignment {
  bool resumes() const { return replica || !resume_from.empty(); }

  // Its `workers` is the number at the job's start: use `world_size`. It has this host's copies in
  // place of URLs.
  JobSpec job;
  std::string stored_out_dir;  // As the job names it, perhaps by a URL.
  JobDescription description;  // Not for reading: each manifest gets it as its `job`.
  StepState state;             // Where this generation starts.
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  std::string coordinator_ip;  // As this rank reached it.
  int64_t generation = 0;
  std::string checkpoint_root;     // OUT/checkpoints. It may not exist yet.
  std::string resume_from;         // The newest checkpoint's folder, if there is one.
  int keep_checkpoints = 1;        // See CommitCheckpoint().
  std::optional<Replica> replica;  // If there is one, it has `state`.
  std::string replica_key;
  absl::Duration lease;
};

// Somebody wants to see a parameter.
struct ParameterRequest {
  uint64_t task_id = 0;
  std::string name;
};

struct TensorCopy {
  File values;  // In fp32.
  std::vector<int64_t> shape;
  int64_t step = 0;
};

// Since the report before.
struct RankUsage {
  absl::Duration compute;
  absl::Duration wait;
};

// See ReplicaOffer in worker.proto.
struct ReplicaOffer {
  std::string obstacle;
  bool due = false;
};

// What a heartbeat says of how far the rank has got. See HeartbeatRequest in worker.proto.
struct RankProgress {
  int64_t collective = 0;
  std::string label;
  bool in_training_loop = false;
};

// What to do once a step's decision is applied. The same for every rank.
struct StepInstructions {
  // Write a checkpoint, with the assignment's `description` in it. Rank 0 settles each save,
  // in the order of their steps, with CommitCheckpoint() or ReportSaveFailure(): at a later step's
  // boundary, or at once after `stop` and after the last step, which always has `save`.
  bool save = false;
  // Copy the state to the workers' memory, and call ReportReplica(). Only if every rank has
  // offered.
  bool replicate = false;
  // Report no further step, but call Leave(). It comes with one of those, and never on the last
  // step.
  bool stop = false;
  std::string lr_journal;  // With one of those: for the manifest's `job`, under kLrJournalKey.
  // First of all, every rank helps to copy each of these, and rank 0 calls SendTensor().
  std::vector<ParameterRequest> parameters;
};

enum class AfterStop {
  kExit,  // The generation has ended. Call nothing more, not even Finish().
  kGoOn,  // The save or the replica failed, so the generation goes on with the next step.
};

struct RankResult {
  std::string weights_hash;
  int64_t peak_rss_bytes = 0;
  BestChoice best;
};

// For how long a rank waits for an object store where it cannot do without: as it starts and ends.
inline constexpr absl::Duration kLongOutage = absl::Hours(1);

// The store, CheckCurrent() and ReportReplica() are thread-safe. The rest is for one thread at a
// time.
class CoordinatorLink {
 public:
  // Joins the generation that the worker started this process for, as its environment says, and
  // confines the process to that worker's roots. A warm rank first waits for that generation. An
  // ObjectStore then has the patience of kLongOutage.
  // PermissionDenied if this worker cannot serve the job: exit with kExitDeclined.
  static absl::StatusOr<std::unique_ptr<CoordinatorLink>> FromEnvironment();

  virtual ~CoordinatorLink() = default;

  virtual const RankAssignment& assignment() const = 0;

  // The generation's key-value store, where its ranks meet. Get waits until the key is set.
  virtual absl::Status StoreSet(const std::string& key, const std::string& value) = 0;
  virtual absl::StatusOr<std::string> StoreGet(const std::string& key) = 0;

  // From a script's rank 0, while no rank has a report under way.
  virtual absl::Status BeginTraining(const std::string& config_json, const StepState& state) = 0;
  // Returns when every rank has reported and the decision is stored.
  virtual absl::StatusOr<StepDecision> ReportStep(const StepReport& report, const RankUsage& usage,
                                                  const std::optional<ReplicaOffer>& offer) = 0;
  // Those that came with the latest decision. A skipped step may have some; kFail has none.
  virtual StepInstructions instructions() const = 0;

  // From rank 0. It returns at once, and the tensor or the error goes out beside the training.
  virtual void SendTensor(uint64_t task_id, absl::StatusOr<TensorCopy> copy) = 0;
  // From rank 0, once `step` is decided.
  virtual absl::Status ReportEvaluation(int64_t step, double loss, int64_t targets) = 0;
  // `get` is called on another thread, for each heartbeat, until it is replaced. It may be null.
  virtual void ShowProgress(std::function<RankProgress()> get) = 0;
  // Returns, once all ranks have called, whether the replica is whole.
  virtual absl::StatusOr<bool> ReportReplica(int64_t step,
                                             const absl::StatusOr<ReplicaShard>& shard) = 0;

  // Aborted unless the generation still runs. Call it just before publishing a checkpoint or the
  // result, so that a rank that was frozen and has been replaced overwrites nothing.
  virtual absl::Status CheckCurrent() = 0;

  // From rank 0: the save instructed at `step` is published as `path`, a folder in
  // `checkpoint_root`. The coordinator then knows this checkpoint and the `keep_checkpoints - 1`
  // before it. Only after OK may older ones be removed. A folder of a later step, which an earlier
  // generation published and never committed, must not count among those that are kept.
  virtual absl::Status CommitCheckpoint(int64_t step, const std::string& path) = 0;
  // The checkpoints that exports and other jobs have yet to read, which must not be removed.
  virtual absl::StatusOr<std::vector<std::string>> ListNeededCheckpoints() = 0;
  // From rank 0: the save of `step` failed on some rank. The user is told; the job goes on.
  virtual absl::Status ReportSaveFailure(int64_t step, const std::string& message) = 0;
  // From rank 0: after the last step's save, the result has failed too. The user is told, and that
  // save may be settled once more.
  virtual absl::Status ReportResultFailure(const std::string& message) = 0;

  // After `stop`, from every rank, whether or not the save worked. Rank 0 calls it once it has
  // settled the save and removed old checkpoints; the others may call it sooner. All get the same
  // answer, though with kExit the process may be killed first.
  virtual absl::StatusOr<AfterStop> Leave() = 0;

  // The job succeeds when every rank has called this. Rank 0 calls it with the last save settled
  // and the result written; a result that an earlier generation wrote is to be replaced.
  virtual absl::Status Finish(const RankResult& result) = 0;

  // Ends the generation. What follows depends on the code:
  //   InvalidArgument  The user's input was wrong. The job fails at once.
  //   DataLoss         Before the generation's first step, it means that what was loaded is
  //   damaged,
  //                    so use it for nothing else. The job rolls back to the checkpoint before it.
  //                    The first call ends every rank: let rank 0 set the folder aside before it.
  //   Unavailable      A peer was lost: a symptom, which gives way to the root cause if one comes.
  //   any other        The job rolls back, and fails after a few attempts.
  virtual absl::Status Fail(const absl::Status& cause) = 0;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_LINK_COORDINATOR_LINK_H_
