#include "job/prepare/earlier_job.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/best_choice.h"
#include "core/job_description.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "job/output/job_report.h"
#include "job/prepare/job_differences.h"
#include "rpc/convert.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/files.h"
#include "storage/job_store/job_store.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::optional<v1::Job>> ReadStoredJob(const fs::path& dir) {
  const absl::StatusOr<std::unique_ptr<JobStore>> store =
      JobStore::Open(dir, JobStore::Mode::kReadOnly);
  if (absl::IsNotFound(store.status())) return std::nullopt;
  const absl::StatusOr<std::vector<v1::Job>> jobs =
      store.ok() ? (*store)->ReadJobs() : store.status();
  if (absl::IsDataLoss(jobs.status())) {
    return absl::DataLossError(
        absl::StrCat(jobs.status().message(), "; without that folder, its checkpoints resume"));
  }
  if (!jobs.ok()) return jobs.status();
  if (jobs->empty()) return std::nullopt;
  return jobs->back();
}

// Whether `step` was published but never committed, and the job then rolled back past it. The steps
// that led there are no longer in the history.
bool WasGivenUp(const std::optional<v1::Job>& job, int64_t step) {
  return job && step > job->status().step_state().step() && step < job->status().fault().step();
}

absl::Status ReadCheckpoints(const fs::path& dir, EarlierJob& earlier) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<CheckpointRoot::Entry> entries,
                         CheckpointRoot(dir).Candidates());
  auto& kept = *earlier.inheritance.mutable_checkpoints()->mutable_kept();
  for (const auto& [tag, checkpoint] : entries) {
    if (absl::IsDataLoss(checkpoint.status())) {
      earlier.damaged.push_back({.tag = tag, .why = std::string(checkpoint.status().message())});
      continue;
    }
    if (!checkpoint.ok()) return checkpoint.status();
    const CheckpointHeader& header = checkpoint->header();
    const int64_t step = header.step_state.step;
    if (step < 1 || WasGivenUp(earlier.stored, step)) continue;
    absl::StatusOr<JobSpec> job = DescribedJob(header.job, header.config_json);
    if (header.job.contains(kImportedKey)) {  // It is of no job, so any may start from it.
      if (!kept.empty() && step >= kept.rbegin()->step_state().step()) continue;
    } else if (!kept.empty() && !earlier.spec) {
      return absl::InvalidArgumentError(
          absl::StrCat(dir.native(), " has an imported checkpoint, and older ones of another job"));
    } else if (kept.empty()) {
      if (!job.ok()) {
        return absl::InvalidArgumentError(absl::StrCat(
            "cannot resume from ", checkpoint->dir().native(), ": ", job.status().message()));
      }
      const BestChoice best =
          BestChoice::In(header.job, job->eval_fingerprint).value_or(BestChoice());
      earlier.lost_best =
          best.step > 0 && !CheckpointRoot(dir.parent_path() / kBestDir).Open(best.tag()).ok();
      earlier.spec = *std::move(job);
      if (const auto journal = header.job.find(kLrJournalKey); journal != header.job.end()) {
        earlier.inheritance.set_lr_journal(journal->second);
      }
    } else if (!job.ok() || step >= kept.rbegin()->step_state().step() ||
               job->model_fingerprint != earlier.spec->model_fingerprint ||
               job->data_fingerprint != earlier.spec->data_fingerprint) {
      continue;  // It is no ancestor of the newest.
    }
    v1::Checkpoint& added = *kept.Add();
    added.set_path(checkpoint->dir().native());
    *added.mutable_step_state() = ToProto(header.step_state);
  }
  std::reverse(kept.pointer_begin(), kept.pointer_end());
  return absl::OkStatus();
}

// How many rows short of whole batches the job is after `step`.
int64_t RowsLacking(const JobSpec& job, int64_t step) {
  const absl::StatusOr<TrainConfig> config = ParseConfig(job.config_json, 1);
  if (!job.row_limit || !config.ok()) return 0;
  return std::max<int64_t>(
      0, step * config->batch.rows * config->batch.micro_batches - *job.row_limit);
}

}  // namespace

absl::StatusOr<EarlierJob> EarlierJob::Read(const fs::path& store, const fs::path& checkpoints,
                                            bool has_summary) {
  EarlierJob earlier;
  ZEROD_ASSIGN_OR_RETURN(earlier.stored, ReadStoredJob(store));
  if (earlier.stored && earlier.stored->spec().has_script()) {
    return absl::InvalidArgumentError("it holds the job of a script");
  }
  ZEROD_RETURN_IF_ERROR(ReadCheckpoints(checkpoints, earlier));
  if (!earlier.stored) {
    earlier.finished = has_summary && earlier.spec &&
                       (earlier.step() == earlier.spec->steps || earlier.spec->patience > 0);
    return earlier;
  }
  const v1::JobStatus& status = earlier.stored->status();
  const bool cut_off = status.state() == v1::JOB_STATE_RUNNING && !status.pause_wanted();
  earlier.inheritance.set_generation(status.generation());
  if (earlier.spec) {
    earlier.inheritance.set_recoveries(status.recoveries() + (cut_off ? 1 : 0));
    earlier.inheritance.set_repeated_steps(
        status.repeated_steps() +
        std::max<int64_t>(status.step_state().step() - earlier.step(), 0));
    // The store also has the changes that came after the checkpoint.
    earlier.inheritance.set_lr_journal(status.lr_journal());
  }
  earlier.finished = status.state() == v1::JOB_STATE_SUCCEEDED;
  if (earlier.finished) {
    const v1::JobSpec& stored = earlier.stored->spec();
    ZEROD_ASSIGN_OR_RETURN(earlier.spec, DescribedJob(DescriptionOf(stored), stored.config_json()));
  }
  return earlier;
}

absl::StatusOr<EarlierJob> EarlierJob::OfScript(const fs::path& store) {
  EarlierJob earlier;
  ZEROD_ASSIGN_OR_RETURN(earlier.stored, ReadStoredJob(store));
  // A submitted job has no store here, but its rows.
  const bool is_training = earlier.stored ? !earlier.stored->spec().has_script()
                                          : IsFile(store.parent_path() / "tokens");
  if (is_training) return absl::InvalidArgumentError("it holds a job that is no script");
  return earlier;
}

int64_t EarlierJob::step() const {
  const auto& kept = inheritance.checkpoints().kept();
  return kept.empty() ? 0 : kept.rbegin()->step_state().step();
}

std::vector<std::string> EarlierJob::ResumeNotes(const JobSpec& now, int64_t reported) const {
  std::vector<std::string> notes;
  if (!spec || step() == 0) return notes;
  const std::vector<std::string> stretched = ConfigDifferences(spec->config_json, now.config_json);
  if (!stretched.empty()) {
    notes.push_back(absl::StrCat("the schedule is stretched to the new length: ",
                                 absl::StrJoin(stretched, "; ")));
  }
  if (const int64_t rows = RowsLacking(*spec, step()); rows > 0 && now.steps > step()) {
    notes.push_back(absl::StrCat("step ", step(),
                                 " ended an epoch and was short, so the next epoch passes over ",
                                 Counted(rows, "row"), " that would have filled it"));
  }
  if (now.keep_best && (lost_best || now.eval_fingerprint != spec->eval_fingerprint)) {
    notes.push_back(
        absl::StrCat("warning: the best weights are chosen from step ", step(), " on, since ",
                     lost_best ? "those in best/ are gone"
                               : "earlier ones were not kept for this evaluation data"));
  }
  if (reported < step()) {
    notes.push_back(
        absl::StrCat("warning: ", kMetricsFile, " lacks steps ", reported + 1, " to ", step()));
  }
  return notes;
}

bool EarlierJob::HasOtherResult(const JobSpec& now) const {
  return spec &&
         (now.export_precision != spec->export_precision || now.merges() != spec->merges() ||
          now.eval_fingerprint != spec->eval_fingerprint || now.patience != spec->patience);
}

std::optional<std::string> EarlierJob::Obstacle(const JobSpec& now) const {
  constexpr size_t kMostShown = 6;
  if (!spec && step() > now.steps) {
    return absl::StrCat("its checkpoint is of step ", step(), ", and this job would end at step ",
                        now.steps);
  }
  if (!spec) return std::nullopt;
  std::vector<std::string> differences = JobDifferences(*spec, now);
  // The last step of a number of epochs may be short, and that step has been taken.
  if (now.steps == step() && now.steps == spec->steps && now.row_limit != spec->row_limit) {
    differences.emplace_back("the last step has other rows (--epochs or --steps)");
  }
  if (const size_t count = differences.size(); count > kMostShown + 1) {
    differences.resize(kMostShown);
    differences.push_back(absl::StrCat("and ", count - kMostShown, " more"));
  }
  if (!differences.empty()) {
    return absl::StrCat("it holds another job: ", absl::StrJoin(differences, "; "));
  }
  if (const int64_t reached = finished ? spec->steps : step(); reached > now.steps) {
    return absl::StrCat("its job has reached step ", reached, ", and this one would end at step ",
                        now.steps);
  }
  if (finished && step() == 0 && (now.steps != spec->steps || HasOtherResult(now))) {
    return "its job has finished, and has no checkpoint to continue from";
  }
  return std::nullopt;
}

}  // namespace zerod
