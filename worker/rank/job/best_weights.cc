#include "worker/rank/job/best_weights.h"

#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "core/status_macros.h"
#include "engine/check.h"
#include "engine/state/checkpoint_folder.h"
#include "storage/objects/object_store.h"

namespace zerod {

void BestWeights::Resume(Communicator& communicator, const JobDescription& description) {
  const BestChoice earlier =
      BestChoice::In(description, job_.eval_fingerprint).value_or(BestChoice());
  try {
    if (earlier.step > 0) OpenCheckpoint(communicator, root_.dir(), earlier.tag());
    choice_ = earlier;
  } catch (const NoCheckpointError& error) {  // The job's preparation has told the user.
    std::cerr << "warning: the best weights are chosen anew: " << error.what() << '\n';
  } catch (const DamagedCheckpointError& error) {
    // The checkpoint is whole, and must not be set aside for this.
    throw UsageError(c10::str("the best weights so far are damaged: ", error.what(), ". Delete ",
                              root_.dir().native(), " to go on, and to choose among later ones"));
  }
}

void BestWeights::Save(EngineState& state, SaveRequest request, ModelFiles files) {
  const ObjectStore::Patience patience(kLongOutage);  // A checkpoint will name them.
  request.max_copy_bytes = 0;
  request.with_optimizer = false;
  state.StartSave(CheckpointSink(root_.dir(), choice_.tag(), std::move(files)), std::move(request))
      ->Commit([this] { ThrowIfError(link_.CheckCurrent()); });
}

int64_t BestWeights::OnReplicaStarted() {
  if (spared_from_ == kNoReplica) spared_from_ = choice_.step;
  return choice_.step;
}

void BestWeights::OnCommitted(int64_t named_step) {
  for (int64_t before = spared_from_; before < named_step;) {
    if (spared_from_.compare_exchange_weak(before, named_step)) return;
  }
}

absl::Status BestWeights::RemoveUnneeded(const CheckpointRoot& checkpoints) const {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<CheckpointRoot::Entry> entries, checkpoints.List());
  std::vector<std::string> needed = {root_.dir() / choice_.tag()};
  for (const auto& [tag, checkpoint] : entries) {
    if (!checkpoint.ok()) continue;
    if (const auto choice = BestChoice::In(checkpoint->header().job, job_.eval_fingerprint)) {
      needed.push_back(root_.dir() / choice->tag());
    }
  }
  ZEROD_ASSIGN_OR_RETURN(const std::vector<CheckpointRoot::Entry> own, root_.List());
  for (const auto& [tag, checkpoint] : own) {  // A user may have put copies of checkpoints here.
    if (!checkpoint.ok()) continue;
    const JobDescription& job = checkpoint->header().job;
    const auto choice = job.find(kBestKey);
    const std::string step = std::to_string(checkpoint->header().step_state.step);
    if (choice == job.end() || !choice->second.starts_with(step + " ") ||
        checkpoint->header().step_state.step >= spared_from_)
      needed.push_back(root_.dir() / tag);
  }
  return root_.Retain("step-", 1, needed).status();
}

std::optional<Checkpoint> BestWeights::OpenUnlessOf(int64_t step) const {
  if (choice_.step == 0 || choice_.step == step) return std::nullopt;
  ObjectStore::SetPatience(kLongOutage);  // The result is read from them.
  return ValueOrThrow(root_.Open(choice_.tag()));
}

}  // namespace zerod
