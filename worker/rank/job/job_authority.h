#ifndef ZEROD_WORKER_RANK_JOB_JOB_AUTHORITY_H_
#define ZEROD_WORKER_RANK_JOB_JOB_AUTHORITY_H_

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "engine/state/state_save.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "worker/rank/job/best_weights.h"
#include "worker/rank/job/replicator.h"
#include "worker/rank/job/reporting_authority.h"
#include "worker/rank/job/trace_file.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

// Unwinds a rank's training loop when its generation has ended in good order. It is not a
// std::exception, so that a loop's own handlers let it pass.
struct GenerationEnded {};

// Does for the job's engine what the coordinator says: resumes, reports, saves, replicates and
// stops.
class JobAuthority : public ReportingAuthority {
 public:
  explicit JobAuthority(CoordinatorLink& link);

  Resumes Enlist(std::string_view config) override;
  void OnCreated(EngineState& state) override;
  void OnStepEnded(EngineState& state) override;

  // Before the engine exists: it will load its frozen parameters itself, also when it resumes. A
  // program with a loop of its own does not, whatever the job's spec allows.
  void OmitBase() { omits_base_ = true; }
  bool resumes() const { return assignment_.resumes(); }
  // From now on nothing but the training is done between two steps. Any thread may ask.
  void EnterTrainingLoop() { in_training_loop_ = true; }
  bool in_training_loop() const { return in_training_loop_; }
  // Collective. Takes the evaluation loss of the current weights. False ends the training early.
  bool GoesOnAfter(double loss);
  const BestChoice& best() { return best_.choice(); }
  // Nothing if the result is the current weights.
  std::optional<Checkpoint> OpenBestWeights() const {
    return best_.OpenUnlessOf(state_->step_state().step);
  }

  // Collective. Returns what `write` does, which has the same outcome on every rank. While no
  // checkpoint has the last step, it meets an error by trying both again, for as long as it takes.
  std::string WriteResult(absl::FunctionRef<absl::StatusOr<std::string>()> write);
  // On the rank that has written the result, if --out is in an object store.
  absl::Status UploadResult() const;
  std::string& user_state() { return user_state_; }

 private:
  void RequireSharedFolder(Communicator& communicator);
  void RequireOwnFolder() const;
  void Resume(EngineState& state);
  std::unique_ptr<StateSource> OpenNewestCheckpoint(const World& world);
  std::optional<ReplicaOffer> OfferReplica(int64_t step) override;
  void StartReplica(EngineState& state);
  bool FirstSaveIsNear(int64_t step) const;
  SaveRequest NewSaveRequest();
  ModelFiles ListFilesToSave() const;
  void StartSave(EngineState& state, bool overlaps);
  void SettleSave();
  void RemoveOldCheckpoints();
  void AwaitRemoval();

  CheckpointRoot root_;
  BestWeights best_;
  EngineState* state_ = nullptr;
  std::string user_state_;
  bool enlisted_ = false;
  bool omits_base_ = false;
  std::atomic<bool> in_training_loop_ = false;
  const absl::Time start_ = absl::Now();
  bool anticipated_ = false;
  std::optional<TraceFile> trace_;
  std::unique_ptr<StateSave> save_;
  EngineState* unsaved_ = nullptr;  // Set if the latest save has failed, or is under way.
  absl::Duration stall_;            // What `save_` has cost the training so far.
  // Tags that an earlier generation published, and the coordinator never heard of.
  std::set<std::string> uncommitted_;
  std::future<void> removal_;
  std::optional<Replicator> replicator_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_JOB_AUTHORITY_H_
