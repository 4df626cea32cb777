#include "worker/rank/job/job_authority.h"

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "core/status_macros.h"
#include "engine/check.h"
#include "engine/state/checkpoint_folder.h"
#include "engine/zero/engine_state.h"
#include "job/output/run_id.h"
#include "models/hf/folder_layout.h"
#include "storage/objects/cache.h"
#include "storage/objects/object_store.h"
#include "worker/rank/job/replica_state.h"

namespace zerod {
namespace {

constexpr std::string_view kTagPrefix = "step-";

std::string TagOf(const std::filesystem::path& checkpoint) { return checkpoint.filename(); }

}  // namespace

JobAuthority::JobAuthority(CoordinatorLink& link)
    : ReportingAuthority(link), root_(assignment_.checkpoint_root), best_(link) {}

StepAuthority::Resumes JobAuthority::Enlist(std::string_view config) {
  ZEROD_REQUIRE(!std::exchange(enlisted_, true), "only one engine can report a job's steps");
  ZEROD_REQUIRE(config == assignment_.job.config_json,
                "the engine that reports a job's steps must have the job's config");
  if (!resumes()) return Resumes::kNothing;
  return omits_base_ ? Resumes::kTrained : Resumes::kAll;
}

void JobAuthority::OnCreated(EngineState& state) {
  state_ = &state;
  RequireSharedFolder(state.world().communicator());
  if (resumes()) Resume(state);
  if (assignment_.job.replicate_every != kReplicateOff)
    replicator_.emplace(link_, state.world(), state.View(NewSaveRequest()));
  Log(c10::str("training from step ", state.step_state().step));
  ObjectStore::SetPatience(2 * assignment_.lease);  // A save is not worth a longer wait.
  if (const std::string& file = assignment_.job.trace_file; !file.empty()) {
    trace_.emplace(file, state.world().communicator(), resumes());
  }
  BeginReporting(state);
  if (!leads()) return;
  for (const CheckpointRoot::Entry& entry :
       root_.List().value_or(std::vector<CheckpointRoot::Entry>())) {
    if (entry.tag == TagOf(assignment_.resume_from)) break;
    uncommitted_.insert(entry.tag);
  }
  // With no step left, no save will come to finish what the generation before was removing.
  if (state.step_state().step < assignment_.job.steps) return;
  root_.Sweep().IgnoreError();
  RemoveOldCheckpoints();
}

void JobAuthority::RequireSharedFolder(Communicator& communicator) {
  if (communicator.size() == 1) return;
  const std::string label = "check the checkpoint folder";
  const SaveId probe{"probe", std::to_string(assignment_.generation)};
  const absl::StatusOr<std::string> record = root_.WriteShard(probe, communicator.rank(), {});
  // A folder that cannot be written fails each save, which is shown, and not the job.
  const bool written = communicator.FirstError(label, record.status()).ok();
  const std::vector<std::string> records = communicator.GatherStrings(label, record.value_or(""));
  const std::string failure = communicator.GatherStrings(
      label, written && leads() ? root_.CheckShardsAreVisible(probe, records).message() : "")[0];
  if (leads() || !failure.empty()) root_.Discard(probe).IgnoreError();
  // The first rank to report this ends them all, so each must have cleaned up by then.
  if (!failure.empty()) communicator.GatherStrings(label, "");
  ZEROD_REQUIRE(failure.empty(), failure);
}

// No lock keeps a later job out of an object store.
void JobAuthority::RequireOwnFolder() const {
  const std::optional<std::string>& run_id = assignment_.job.run_id;
  if (!root_.in_store() || !run_id) return;
  const absl::Status own = CheckRunId(assignment_.stored_out_dir, *run_id);
  ZEROD_REQUIRE(!absl::IsFailedPrecondition(own), own.message());
}

void JobAuthority::Resume(EngineState& state) {
  Communicator& communicator = state.world().communicator();
  const std::unique_ptr<StateSource> source = assignment_.replica
                                                  ? OpenReplica(communicator, assignment_)
                                                  : OpenNewestCheckpoint(state.world());
  try {
    user_state_ = state.Load(*source, {}, /*needs_frozen=*/!omits_base_).user_state;
  } catch (const DamagedCheckpointError&) {  // Perhaps on this rank alone.
    if (!assignment_.replica) root_.SetAside(TagOf(assignment_.resume_from)).IgnoreError();
    throw;
  }
  if (!assignment_.job.keep_best) return;
  best_.Resume(communicator, source->header().job);
  if (assignment_.replica) best_.OnReplicaStarted();
}

std::unique_ptr<StateSource> JobAuthority::OpenNewestCheckpoint(const World& world) {
  const std::string tag = TagOf(assignment_.resume_from);
  try {
    // To verify it first would download it twice.
    OpenedCheckpoint opened =
        OpenCheckpoint(world.communicator(), root_.dir(), tag, /*verifies=*/!root_.in_store());
    if (opened.source->header().step_state != assignment_.state) {
      throw DamagedCheckpointError(assignment_.resume_from +
                                   " is not the checkpoint that was recorded under that name");
    }
    return std::move(opened.source);
  } catch (const NoCheckpointError& error) {
    throw DamagedCheckpointError(error.what());
  } catch (const DamagedCheckpointError&) {
    if (leads()) root_.SetAside(tag).IgnoreError();
    world.Barrier();  // The first rank to report this ends them all.
    throw;
  }
}

std::optional<ReplicaOffer> JobAuthority::OfferReplica(int64_t step) {
  return replicator_ ? std::optional(replicator_->Offer(step)) : std::nullopt;
}

void JobAuthority::StartReplica(EngineState& state) {
  replicator_.value().Start(state, NewSaveRequest(),
                            [this, named = best_.OnReplicaStarted()] { best_.OnCommitted(named); });
}

void JobAuthority::OnStepEnded(EngineState& state) {
  if (trace_) trace_->EndStep(state.step_state().step);
  const StepInstructions instructions = link_.instructions();
  const bool pauses = instructions.stop || state.step_state().step >= assignment_.job.steps;
  ReportingAuthority::OnStepEnded(state);
  const absl::Duration reclaiming = state.TakeReclaimTime();
  stall_ += reclaiming;
  if (replicator_) replicator_->AddStall(reclaiming);
  if (save_ && (instructions.save || save_->Written())) SettleSave();
  if (instructions.replicate) StartReplica(state);
  if (instructions.save) StartSave(state, /*overlaps=*/!pauses);
  if (!anticipated_ && !pauses && (instructions.save || FirstSaveIsNear(state.step_state().step))) {
    anticipated_ = true;
    if (!instructions.save) state.AnticipateSave();
  }
  if (!pauses) return;
  if (save_) SettleSave();
  if (replicator_) replicator_->Await();
  AwaitRemoval();
  if (instructions.stop && ValueOrThrow(link_.Leave()) == AfterStop::kExit) throw GenerationEnded();
}

bool JobAuthority::GoesOnAfter(double loss) {
  const JobSpec& job = assignment_.job;
  if (!job.keep_best || state_->step_state().step == 0) return true;
  const int64_t step = state_->step_state().step;
  // A save that is under way names the choice so far, and a removal reads it.
  if (save_) SettleSave();
  AwaitRemoval();
  const bool is_best = best_.choice().Consider(step, loss);
  const bool stops = job.patience > 0 && best_.choice().worse_since >= job.patience;
  if (is_best && step < job.steps) {
    best_.Save(*state_, NewSaveRequest(), ListFilesToSave());
    if (leads()) RemoveOldCheckpoints();
  }
  if (stops && step < job.steps) unsaved_ = nullptr;  // The coordinator has ordered no save here.
  return !stops;
}

// Only a guess, for speed: the coordinator decides when to save.
bool JobAuthority::FirstSaveIsNear(int64_t step) const {
  constexpr int64_t kNear = 5;  // Steps.
  const JobSpec& job = assignment_.job;
  if (job.checkpoint_every > 0) {
    const int64_t next = (step / job.checkpoint_every + 1) * job.checkpoint_every;
    if (next <= step + kNear && next < job.steps) return true;
  }
  const absl::Duration elapsed = absl::Now() - start_;
  const int64_t ahead = std::min(kNear, job.steps - 1 - step);
  return job.checkpoint_seconds > 0 &&
         elapsed + elapsed / (step - assignment_.state.step) * ahead >=
             absl::Seconds(job.checkpoint_seconds);
}

SaveRequest JobAuthority::NewSaveRequest() {
  SaveRequest request{
      .job = assignment_.description, .user_state = user_state_, .with_frozen = !omits_base_};
  if (const std::string journal = link_.instructions().lr_journal; !journal.empty()) {
    request.job[kLrJournalKey] = journal;
  }
  if (!omits_base_) request.job.erase(kOmitsBaseKey);
  if (assignment_.job.keep_best) request.job[kBestKey] = best_.choice().Format();
  return request;
}

ModelFiles JobAuthority::ListFilesToSave() const {
  const BuiltInSpec* model = assignment_.job.built_in();
  return model != nullptr ? ModelFiles{model->files_dir(), ListModelFiles(model->files_dir())}
                          : ModelFiles();
}

void JobAuthority::StartSave(EngineState& state, bool overlaps) {
  const absl::Time start = absl::Now();
  AwaitRemoval();
  if (leads()) {
    ThrowIfError(link_.CheckCurrent());
    RequireOwnFolder();
  }
  SaveRequest request = NewSaveRequest();
  // With no training to overlap, a copy would only cost memory.
  if (!overlaps) request.max_copy_bytes = 0;
  unsaved_ = &state;
  // The copy is made beside the next forward and backward, which change nothing that is saved.
  save_ = state.StartSave(
      CheckpointSink(root_.dir(), c10::str(kTagPrefix, state.step_state().step), ListFilesToSave()),
      std::move(request));
  stall_ = absl::Now() - start;
}

std::string JobAuthority::WriteResult(absl::FunctionRef<absl::StatusOr<std::string>()> write) {
  constexpr absl::Duration kLongestPause = absl::Seconds(30);
  const auto save_again = [this] {
    StartSave(*unsaved_, /*overlaps=*/false);
    SettleSave();
    AwaitRemoval();
  };
  // With a checkpoint, the ranks hold nothing that the user must hear of.
  if (unsaved_ == nullptr) ObjectStore::SetPatience(kLongOutage);
  bool retried = false;
  for (absl::Duration pause = absl::Seconds(1);; pause = std::min(2 * pause, kLongestPause)) {
    ThrowIfError(link_.CheckCurrent());
    absl::StatusOr<std::string> hash = write();
    // There may now be room for the checkpoint too, without which the job cannot be extended.
    if (hash.ok() && retried && unsaved_ != nullptr) save_again();
    if (hash.ok() || unsaved_ == nullptr) return ValueOrThrow(std::move(hash));
    const std::string cause(hash.status().message());
    Log("the result could not be written: " + cause);
    if (leads()) ThrowIfError(link_.ReportResultFailure(cause));
    save_again();
    retried = true;
    if (unsaved_ != nullptr) absl::SleepFor(pause);
  }
}

absl::Status JobAuthority::UploadResult() const {
  const std::filesystem::path out = assignment_.stored_out_dir;
  ZEROD_RETURN_IF_ERROR(UploadAndForget(out / kAdapterDir));
  return UploadAndForget(out / "model");
}

void JobAuthority::SettleSave() {
  const absl::Time start = absl::Now();
  try {
    const std::filesystem::path path = save_->Commit([&] { ThrowIfError(link_.CheckCurrent()); });
    unsaved_ = nullptr;
    if (leads()) {
      ThrowIfError(link_.CommitCheckpoint(save_->step(), path));
      uncommitted_.erase(TagOf(path));
      // No evaluation comes between a save's start and this.
      best_.OnCommitted(best_.choice().step);
      removal_ = std::async(std::launch::async, [this] { RemoveOldCheckpoints(); });
    }
    Log(c10::str("saved ", save_->step(), " steps; training stalled for ",
                 absl::ToDoubleSeconds(stall_ + (absl::Now() - start)), " s"));
  } catch (const SaveError& error) {
    Log(error.what());
    if (leads()) ThrowIfError(link_.ReportSaveFailure(save_->step(), error.what()));
  }
  save_.reset();
}

// Deleting gigabytes takes a while, so this runs beside the training.
void JobAuthority::RemoveOldCheckpoints() {
  int keep = assignment_.keep_checkpoints;
  int counted = 0;
  for (const auto& [tag, checkpoint] :
       root_.List().value_or(std::vector<CheckpointRoot::Entry>())) {
    if (!checkpoint.ok() || !HasAutomaticTag(*checkpoint, kTagPrefix)) continue;
    if (counted++ < keep && uncommitted_.contains(tag)) ++keep;
  }
  const absl::StatusOr<std::vector<std::string>> needed = link_.ListNeededCheckpoints();
  absl::Status status =
      needed.ok() ? root_.Retain(kTagPrefix, keep, *needed).status() : needed.status();
  if (assignment_.job.keep_best) status.Update(best_.RemoveUnneeded(root_));
  if (!status.ok()) Log(c10::str("cannot remove old checkpoints: ", status.message()));
}

void JobAuthority::AwaitRemoval() {
  if (removal_.valid()) removal_.get();
}

}  // namespace zerod
