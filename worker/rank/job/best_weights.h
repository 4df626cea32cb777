// The weights of a job's least evaluation loss, in OUT/best. Each checkpoint names those that were
// the best before its step, and they stay as long as it does. So a job that rolls back or resumes
// chooses as one that never stopped.

#ifndef ZEROD_WORKER_RANK_JOB_BEST_WEIGHTS_H_
#define ZEROD_WORKER_RANK_JOB_BEST_WEIGHTS_H_

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>

#include "core/best_choice.h"
#include "engine/zero/engine_state.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

class BestWeights {
 public:
  explicit BestWeights(CoordinatorLink& link)
      : link_(link),
        job_(link.assignment().job),
        root_(std::filesystem::path(link.assignment().stored_out_dir) / kBestDir) {}

  BestChoice& choice() { return choice_; }

  // Collective. Takes over the choice in a checkpoint's `description`, if its weights are whole.
  void Resume(Communicator& communicator, const JobDescription& description);
  // Collective. Saves the weights of `state`, which are the choice. No other save is under way.
  void Save(EngineState& state, SaveRequest request, ModelFiles files);
  // A replica names a choice too, as does each later one. This returns the step of that choice,
  // which goes to the thread-safe OnCommitted() once the job cannot roll back beyond it.
  int64_t OnReplicaStarted();
  void OnCommitted(int64_t named_step);
  // On one rank: removes those that neither the choice, a replica nor one of `checkpoints` names.
  absl::Status RemoveUnneeded(const CheckpointRoot& checkpoints) const;
  // Nothing if there is no choice, or if it is the weights after `step`.
  std::optional<Checkpoint> OpenUnlessOf(int64_t step) const;

 private:
  CoordinatorLink& link_;
  const JobSpec& job_;
  CheckpointRoot root_;
  BestChoice choice_;
  static constexpr int64_t kNoReplica = std::numeric_limits<int64_t>::max();
  std::atomic<int64_t> spared_from_ = kNoReplica;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_BEST_WEIGHTS_H_
