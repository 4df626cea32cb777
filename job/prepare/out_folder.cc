#include "job/prepare/out_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/best_choice.h"
#include "core/json_limits.h"
#include "core/number_text.h"
#include "core/one_line.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "data/token_cache.h"
#include "job/output/job_report.h"
#include "job/output/run_id.h"
#include "job/output/trackers.h"
#include "job/prepare/job_data.h"
#include "job/prepare/job_file.h"
#include "job/prepare/out_needs.h"
#include "job/prepare/prepare_job.h"
#include "models/hf/folder_layout.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/descriptor.h"
#include "storage/files.h"
#include "storage/objects/cache.h"
#include "storage/objects/object_store.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// A link exists even if its target does not.
bool Exists(const fs::path& path) { return FileSystem::Real().Examine(path).ok(); }

absl::Status Remove(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return absl::ErrnoToStatus(error.value(), "cannot remove " + path.native());
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  if (IsUrl(from.native())) {
    ZEROD_RETURN_IF_ERROR(CopyFolder(from, to));
    return RemoveAll(from);
  }
  std::error_code error;
  fs::rename(from, to, error);
  return absl::ErrnoToStatus(error.value(), "cannot rename " + from.native());
}

absl::Status MoveAside(const fs::path& dir, Observer& observer) {
  fs::path aside = dir.native() + ".old";
  for (int i = 2; Exists(aside); ++i) aside = absl::StrCat(dir.native(), ".old", i);
  ZEROD_RETURN_IF_ERROR(Rename(dir, aside));
  observer.Note(absl::StrCat("moved the earlier ", dir.filename().native(),
                             IsDirectory(aside) ? "/ to " : " to ", aside.native()));
  return absl::OkStatus();
}

bool HaveSameRows(const fs::path& a, const fs::path& b) {
  const absl::StatusOr<TokenCache> first = TokenCache::Open(a);
  const absl::StatusOr<TokenCache> second = TokenCache::Open(b);
  return first.ok() && second.ok() && first->fingerprint() == second->fingerprint();
}

absl::Status WriteSecret(const fs::path& path, std::string_view text) {
  const fs::path staged = fs::path(path).concat(".new");
  ZEROD_RETURN_IF_ERROR(Remove(staged));
  const Descriptor file(open(staged.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  const ssize_t written = file.valid() ? write(file.get(), text.data(), text.size()) : -1;
  if (written != std::ssize(text)) {
    return absl::ErrnoToStatus(written < 0 ? errno : ENOSPC, "cannot write " + staged.native());
  }
  return Rename(staged, path);
}

}  // namespace

absl::Status RemoveUnfinished(const fs::path& out_dir) {
  if (IsUrl(out_dir.native())) ZEROD_RETURN_IF_ERROR(AbortUploads(out_dir));
  const fs::path local = LocalPath(out_dir);
  for (const fs::path& result : {local / "model", local / kAdapterDir / kAdapterWeightsFile}) {
    if (!IsDirectory(result.parent_path())) continue;
    ZEROD_ASSIGN_OR_RETURN(const StagedPath staged, StagedPath::For(result));
    staged.RemoveAbandoned();
  }
  if (IsDirectory(out_dir / kBestDir))
    ZEROD_RETURN_IF_ERROR(CheckpointRoot(out_dir / kBestDir).Sweep());
  return CheckpointRoot(out_dir / "checkpoints").Sweep();
}

absl::StatusOr<std::unique_ptr<OutFolder>> OutFolder::Claim(const std::string& out, Use use,
                                                            const std::function<bool()>& wait) {
  while (true) {
    // Anew, since the holder may have changed or removed the folder.
    std::unique_ptr<OutFolder> folder(new OutFolder());
    folder->use_ = use;
    absl::Status status = folder->Take(out);
    if (status.ok()) return folder;
    if (!folder->contended_ || !wait) return status;
    folder.reset();
    if (!wait()) return status;
  }
}

absl::Status OutFolder::Take(const std::string& out) {
  if (IsUrl(out)) ZEROD_RETURN_IF_ERROR(CheckUrl(out));
  name_ = OneLine(out);
  if (IsUrl(out) && use_ == Use::kScript)
    return Refuse("a script needs a folder, and no object store");
  std::error_code error;
  path_ = fs::weakly_canonical(fs::absolute(LocalPath(out), error), error);
  if (error) return Refuse(error.message());
  if (!path_.has_filename()) path_ = path_.parent_path();
  stored_ = IsUrl(out) ? absl::StripSuffix(out, "/") : path_;
  // A worker could not make such a folder a root, in order to read from it.
  if (absl::StrContains(path_.native(), '\n')) return Refuse("its path has a line break");
  if (Exists(path_) && !IsDirectory(path_)) return Refuse("it is not a folder");

  bool was_marked = Exists(lock_file());
  if (!was_marked && !in_store() && Exists(state()) && !fs::is_empty(state(), error)) {
    return Refuse("it holds 'state', which zerod did not write");
  }
  ZEROD_RETURN_IF_ERROR(Lock());
  const bool script = use_ == Use::kScript;
  if (in_store()) {
    const absl::StatusOr<bool> has_job = FollowStore();
    if (!has_job.ok())
      return BlameInput(
          {has_job.status().code(), absl::StrCat("--out: ", has_job.status().message())});
    was_marked = *has_job;
  } else if (was_marked && !script) {
    RemoveUnfinished(path_).IgnoreError();  // They would count against the free space.
  }
  absl::StatusOr<EarlierJob> earlier =
      script ? EarlierJob::OfScript(store())
             : EarlierJob::Read(store(), checkpoints(), IsFile(path_ / kSummaryFile));
  if (absl::IsUnavailable(earlier.status())) return earlier.status();
  if (!earlier.ok()) return Refuse(earlier.status().message());
  earlier_ = *std::move(earlier);
  ZEROD_RETURN_IF_ERROR(CheckIsOurs(was_marked));
  if (script) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(Remove(scratch()));
  ZEROD_RETURN_IF_ERROR(CreateDirectories(scratch()));
  absl::Status able = RehearseSave(scratch());
  if (able.ok() && !in_store() && IsDirectory(checkpoints())) able = RehearseSave(checkpoints());
  return able.ok() ? able : Refuse(able.message());
}

// Returns whether a job has begun there. Another host may have gone on with this one's.
absl::StatusOr<bool> OutFolder::FollowStore() const {
  const absl::StatusOr<std::string> run_id = ReadFile(stored_ / kRunIdFile);
  if (!run_id.ok() && !absl::IsNotFound(run_id.status())) return run_id.status();
  const fs::path probe = stored_ / "state" / "rehearsal";
  ZEROD_RETURN_IF_ERROR(WriteNewFile(probe, ""));
  ZEROD_RETURN_IF_ERROR(FileSystem::Real().Remove(probe));
  // Only `train` has a job store here, and nobody else has then written its report.
  if (!run_id.ok() || ReadRunId(path_) != *run_id || !IsDirectory(store())) {
    ZEROD_RETURN_IF_ERROR(Remove(store()));
    for (const char* name : {kMetricsFile, kSummaryFile, kJobFile, kRunIdFile}) {
      ZEROD_RETURN_IF_ERROR(Remove(path_ / name));
      ZEROD_RETURN_IF_ERROR(DownloadIfThere(stored_ / name));
    }
  }
  for (const fs::path& folder : {model_files(), path_ / "model", path_ / kAdapterDir})
    ZEROD_RETURN_IF_ERROR(Remove(folder));
  ZEROD_RETURN_IF_ERROR(DownloadIfThere(WithUrls(model_files().native())));
  return run_id.ok();
}

absl::Status OutFolder::BeginInStore(const JobSpec& now) const {
  ZEROD_RETURN_IF_ERROR(RemoveUnfinished(stored_));
  ZEROD_RETURN_IF_ERROR(Upload(stored_ / kJobFile));
  ZEROD_RETURN_IF_ERROR(UploadReport(stored_));
  const BuiltInSpec* inputs = now.built_in();
  if (inputs == nullptr) return absl::OkStatus();
  const fs::path files = WithUrls(model_files().native());
  ZEROD_RETURN_IF_ERROR(RemoveAll(files));
  ZEROD_RETURN_IF_ERROR(UploadAndForget(files));
  ZEROD_RETURN_IF_ERROR(Upload(inputs->token_cache));
  return Upload(inputs->eval_cache);
}

absl::Status OutFolder::Lock() {
  for (fs::path path = lock_file(); !Exists(path) && path.has_relative_path();
       path = path.parent_path()) {
    created_.push_back(path);
  }
  std::error_code error;
  fs::create_directories(state(), error);
  if (error) return Refuse(absl::StrCat("it cannot be created: ", error.message()));
  absl::StatusOr<std::unique_ptr<FileLock>> lock =
      FileLock::Take(lock_file(), FileLock::Mode::kExclusive);
  if (lock.ok()) {
    lock_ = *std::move(lock);
    return absl::OkStatus();
  }
  if (absl::IsAborted(lock.status())) {
    created_.clear();
    contended_ = true;
    return Refuse("another `zerod train` is using it, or a submitted job");
  }
  contended_ = absl::IsNotFound(lock.status());  // Its holder has just abandoned it.
  return Refuse(lock.status().message());
}

absl::Status OutFolder::CheckIsOurs(bool was_marked) const {
  const auto refuse = [this](std::string_view name) {
    return Refuse(absl::StrCat("it holds '", name, "', which zerod did not write"));
  };
  if (!was_marked && !earlier_.spec) {
    for (const char* name : {kMetricsFile, kSummaryFile}) {
      if (Exists(path_ / name)) return refuse(name);
    }
  }
  if (use_ == Use::kScript) return absl::OkStatus();
  // A job writes model/ after its last step, and at no other time.
  bool got_to_the_end = earlier_.spec.has_value();
  if (const std::optional<v1::Job>& job = earlier_.stored) {
    got_to_the_end = job->status().step_state().step() == job->spec().steps() ||
                     job->status().fault().step() > job->spec().steps() ||
                     FromProto(job->spec()).value_or(JobSpec()).patience > 0;
  }
  if (!Exists(model()) || got_to_the_end) return absl::OkStatus();
  if (earlier_.step() == 0) return refuse("model");
  return absl::InvalidArgumentError(absl::StrCat(
      "--out ", name_, " holds 'model', which its job did not write. Move that away to resume."));
}

bool OutFolder::HoldsResultOf(const JobSpec& now) const {
  const std::optional<JobSpec>& before = earlier_.spec;
  return earlier_.finished && before && now.steps == before->steps &&
         !earlier_.HasOtherResult(now) && IsDirectory(result(now));
}

absl::Status OutFolder::CompleteSummary() const {
  if (!earlier_.stored) return absl::OkStatus();
  if (!IsFile(path_ / kSummaryFile)) {
    ZEROD_ASSIGN_OR_RETURN(JobReport report, OpenReport());
    ZEROD_RETURN_IF_ERROR(report.WriteSummary(earlier_.stored->status()));
  }
  return UploadReport(stored_);
}

void OutFolder::NoteUnusedEvalData(const JobSpec& now, Observer& observer) const {
  const ProgramSpec* program = now.program();
  if ((program != nullptr ? program->eval_data : now.built_in()->eval_cache).empty()) return;
  if (earlier_.spec && earlier_.stored && earlier_.stored->status().has_evaluation()) {
    const ProgramSpec* before = earlier_.spec->program();
    const bool same = program != nullptr
                          ? before != nullptr && before->eval_data == program->eval_data
                          : HaveSameRows(EvalCacheOf(new_tokens()), EvalCacheOf(tokens()));
    if (same) return;
  }
  observer.Note(
      "--eval-data has no effect: no step is left to evaluate, and the summary stays as it was");
}

absl::StatusOr<JobReport> OutFolder::OpenReport() const {
  ZEROD_ASSIGN_OR_RETURN(JobReport report, JobReport::Open(path_));
  if (earlier_.stored) ZEROD_RETURN_IF_ERROR(report.CatchUp(store()));
  return report;
}

absl::Status OutFolder::MoveResultsAside(Observer& observer) const {
  if (Exists(model())) ZEROD_RETURN_IF_ERROR(MoveAside(model(), observer));
  if (Exists(path_ / kJobFile) &&
      !IsRecordOfJob(ReadFile(path_ / kJobFile, kMaxSettingsBytes).value_or(""))) {
    if (in_store())
      return Refuse(absl::StrCat("it holds '", kJobFile, "', which zerod did not write"));
    ZEROD_RETURN_IF_ERROR(MoveAside(path_ / kJobFile, observer));
  }
  if (Exists(stored_ / kAdapterDir / kAdapterWeightsFile)) {
    ZEROD_RETURN_IF_ERROR(MoveAside(stored_ / kAdapterDir, observer));
  }
  for (const auto& [tag, why] : earlier_.damaged) {
    ZEROD_ASSIGN_OR_RETURN(const fs::path aside, CheckpointRoot(checkpoints()).SetAside(tag));
    observer.Note(absl::StrCat("the checkpoint ", tag, " is damaged, and is now ", aside.native(),
                               ": ", why));
  }
  if (const std::optional<v1::Job>& job = earlier_.stored; job && earlier_.step() == 0) {
    observer.Note(absl::StrCat(
        "the job in ", name_,
        earlier_.finished ? " finished, but its result is gone"
                          : absl::StrCat(" ended after ", job->status().step_state().step(), " of ",
                                         Counted(job->spec().steps(), "step"), " with no result"),
        ". It has no checkpoint, so this one starts from step 1."));
  }
  return absl::OkStatus();
}

absl::Status OutFolder::Begin(const JobSpec& now, Observer& observer) {
  std::error_code missing;
  if (now.built_in() != nullptr && (model() == now.built_in()->model_dir ||
                                    fs::equivalent(model(), now.built_in()->model_dir, missing))) {
    return Refuse("its model/ is the --model");
  }
  // First, so that nothing of this job is ever taken for the earlier one's.
  ZEROD_RETURN_IF_ERROR(WriteRunId(path_, now.run_id.value_or("")));
  if (in_store()) {
    ZEROD_RETURN_IF_ERROR(Upload(stored_ / kRunIdFile));
    ZEROD_RETURN_IF_ERROR(RemoveAll(stored_ / kSummaryFile));
  }
  if (use_ == Use::kTraining) ZEROD_RETURN_IF_ERROR(MoveResultsAside(observer));
  created_.clear();
  // Without CURRENT there is no store, so being killed on the way leaves no damaged one.
  for (const fs::path& path : {path_ / kSummaryFile, access_file(), store() / "CURRENT", store()}) {
    ZEROD_RETURN_IF_ERROR(Remove(path));
  }
  // A job that begins anew is a new run to the trackers.
  ZEROD_RETURN_IF_ERROR(Remove(path_ / (earlier_.step() == 0 ? kTrackersDir : kTrackerSettings)));
  if (Exists(scratch() / kJobFile))
    ZEROD_RETURN_IF_ERROR(Rename(scratch() / kJobFile, path_ / kJobFile));
  // By renames, since a part of the folder would pass for all of it.
  if (Exists(model_files())) ZEROD_RETURN_IF_ERROR(Rename(model_files(), scratch() / "replaced"));
  if (Exists(new_model_files())) ZEROD_RETURN_IF_ERROR(Rename(new_model_files(), model_files()));
  if (Exists(new_tokens())) ZEROD_RETURN_IF_ERROR(Rename(new_tokens(), tokens()));
  if (const fs::path eval = EvalCacheOf(new_tokens()); Exists(eval)) {
    ZEROD_RETURN_IF_ERROR(Rename(eval, EvalCacheOf(tokens())));
  }
  ZEROD_RETURN_IF_ERROR(Remove(scratch()));
  if (in_store()) ZEROD_RETURN_IF_ERROR(BeginInStore(now));
  return CreateDirectories(logs());
}

absl::Status OutFolder::GrantAccess(const Endpoint& endpoint, std::string_view job_id) const {
  std::string text = absl::StrCat("export ", kJobVariable, "=", job_id, "\n");
  for (const auto& [name, value] : EndpointVariables(endpoint)) {
    absl::StrAppend(&text, "export ", name, "=", value, "\n");
  }
  return WriteSecret(access_file(), text);
}

absl::StatusOr<std::string> OutFolder::GrantViewing(std::string_view page_url,
                                                    std::string_view token) const {
  ZEROD_RETURN_IF_ERROR(WriteSecret(viewer_token_file(), absl::StrCat(token, "\n")));
  ZEROD_RETURN_IF_ERROR(WriteSecret(
      sign_in_file(), absl::StrCat(R"(<!doctype html><meta http-equiv="refresh" content="0; url=)",
                                   page_url, "#token=", token, "\">\n")));
  return "file://" + absl::StrReplaceAll(sign_in_file().native(),
                                         {{"%", "%25"}, {" ", "%20"}, {"#", "%23"}, {"?", "%3F"}});
}

void OutFolder::WithdrawAccess() const {
  for (const fs::path& file : {access_file(), viewer_token_file(), sign_in_file()}) {
    Remove(file).IgnoreError();
  }
}

void OutFolder::Abandon() const {
  std::error_code ignored;
  if (lock_) {
    fs::remove_all(scratch(), ignored);
    lock_->RemoveClaim();
  }
  for (const fs::path& path : created_) fs::remove(path, ignored);  // Only if it is empty.
}

OutFolder::~OutFolder() { Abandon(); }

absl::Status OutFolder::Refuse(std::string_view why) const {
  return absl::InvalidArgumentError(
      absl::StrCat("--out ", name_, ": ", why, ". Choose another --out."));
}

}  // namespace zerod
