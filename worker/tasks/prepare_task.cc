// From a submitted request to a job, as `zerod train` does it from its flags.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "data/data_files.h"
#include "host/gpu.h"
#include "host/python.h"
#include "host/sandbox/confine.h"
#include "host/subprocess.h"
#include "job/job_paths.h"
#include "job/prepare/borrowed_checkpoint.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/registered_job.h"
#include "job/prepare/script_job.h"
#include "job/prepare/stored_inputs.h"
#include "job/prepare/train_flags.h"
#include "models/hf/hub.h"
#include "models/hf/hub_settings.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "storage/files.h"
#include "storage/objects/cache.h"
#include "worker/tasks/tasks.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using enum Roots::Access;

// Under the root that holds --out, unless the worker's own cache is in its roots.
constexpr char kHubCache[] = "hub-cache";
constexpr absl::Duration kLockWait = absl::Minutes(10);

// After links.
bool LiesIn(const fs::path& path, const fs::path& folder) {
  std::error_code unreadable;
  fs::path above = fs::weakly_canonical(path, unreadable);
  for (; above.has_relative_path(); above = above.parent_path()) {
    if (fs::equivalent(above, folder, unreadable)) return true;
  }
  return false;
}

class Preparation : public Observer {
 public:
  Preparation(const v1::PrepareTask& task, TaskContext& context)
      : task_(task), request_(task.request()), context_(context) {}

  absl::Status Run() {
    if (request_.has_script()) return PrepareScript();
    ZEROD_RETURN_IF_ERROR(ReadFlags());
    // The rank program confines itself, once it has loaded its libraries from wherever they are.
    ZEROD_RETURN_IF_ERROR(context_.Decline(FindRegistered(options_)));
    ZEROD_RETURN_IF_ERROR(context_.Decline(FindGpus(options_)));
    ZEROD_RETURN_IF_ERROR(context_.Decline(ConfineThread()));
    ZEROD_RETURN_IF_ERROR(ReachPaths());
    ZEROD_RETURN_IF_ERROR(DownloadInputs(options_, *this));
    ZEROD_ASSIGN_OR_RETURN(ConfigRequest config, CheckOptions(options_));
    if (!request_.config_json().empty()) config.config_text = request_.config_json();
    config.workers_per_device = std::clamp(task_.workers_on_host(), 1, config.workers);
    ZEROD_RETURN_IF_ERROR(ClaimOut(OutFolder::Use::kTraining));
    absl::Status read = ReadInputs(std::move(config));
    if (absl::StrContains(read.message(), kPythonIsNotAllowed)) return context_.Decline(read);
    return read.ok() ? Begin() : read;
  }

  void Doing(std::string_view what) override {
    if (!what.empty()) context_.channel.Tell(what);
  }
  void Downloading(std::string_view file, int64_t bytes, int64_t total) override {
    if (absl::Now() - told_ < absl::Seconds(1)) return;
    Doing(DescribeDownload(file, bytes, total));
    told_ = absl::Now();
  }
  void Note(std::string_view text) override { result().add_warnings(text); }

 private:
  v1::PreparedJob& result() { return *context_.result.mutable_prepared(); }

  absl::Status PrepareScript() {
    const ScriptSpec script = FromProto(request_.script());
    options_ = {.out = request_.out_dir(),
                .workers = request_.max_workers(),
                .device = WorkersDevice(),
                .workers_on_host = std::max(task_.workers_on_host(), 1),
                .rank_program = context_.rank_program};
    ZEROD_RETURN_IF_ERROR(context_.Decline(FindGpus(options_)));
    ZEROD_RETURN_IF_ERROR(context_.Decline(ConfineThread()));
    ZEROD_RETURN_IF_ERROR(ReachOutputs());
    if (!script.is_module()) {
      ZEROD_RETURN_IF_ERROR(context_.Reach(fs::path(script.directory) / script.name(), kRead));
    }
    ZEROD_RETURN_IF_ERROR(context_.Decline(CheckScriptExists(script)));
    ZEROD_RETURN_IF_ERROR(ClaimOut(OutFolder::Use::kScript));
    ZEROD_ASSIGN_OR_RETURN(job_, BeginScriptJob(script, options_, *out_, *this));
    *result().mutable_spec() = ToProto(job_.spec);
    result().set_plan(job_.plan);
    return absl::OkStatus();
  }

  absl::Status ReadFlags() {
    // With no data, a registered model's refusal lists what there is.
    const std::string data = request_.data().empty() ? kRegisteredPrefix : request_.data();
    std::vector<std::string> words = {"--model", request_.model(), "--data",
                                      data,      "--out",          request_.out_dir()};
    words.insert(words.end(), request_.flags().begin(), request_.flags().end());
    ZEROD_ASSIGN_OR_RETURN(options_, ParseJobFlags(words));
    if (options_.config || options_.workers) {
      return absl::InvalidArgumentError(
          "--config and --workers cannot be among a request's flags: it has fields for them");
    }
    options_.workers = request_.max_workers();
    options_.workers_on_host = std::max(task_.workers_on_host(), 1);
    options_.rank_program = context_.rank_program;
    const std::string device = WorkersDevice();
    if (options_.device != "auto" && options_.device != device) {
      return absl::InvalidArgumentError(
          "--device cannot be among a request's flags: it has a field for it");
    }
    options_.device = device;
    return absl::OkStatus();
  }

  // From outside the roots it needs zerod's own programs, and the worker's way to the hub.
  absl::Status ConfineThread() const {
    const HubSettings hub = HubSettings::FromEnvironment().value_or(HubSettings());
    return Confine(context_.roots, {SiblingProgram("."), hub.ca_file, hub.ca_dir});
  }

  absl::Status ReachOutputs() {
    ZEROD_RETURN_IF_ERROR(context_.Reach(options_.out, kWrite));
    if (options_.trace) ZEROD_RETURN_IF_ERROR(context_.Reach(*options_.trace, kWrite));
    for (const std::string& busy : task_.busy_out_dirs()) {
      if (options_.trace && LiesIn(*options_.trace, busy)) {
        return absl::InvalidArgumentError(absl::StrCat("--trace ", *options_.trace, " is in ", busy,
                                                       ", which another job is using"));
      }
      std::error_code missing;
      if (!fs::equivalent(busy, options_.out, missing)) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("--out ", options_.out, " is ", busy, ", which another job is using"));
    }
    return absl::OkStatus();
  }

  absl::Status ReachPaths() {
    ZEROD_RETURN_IF_ERROR(ReachOutputs());
    if (!request_.from_checkpoint().empty()) {
      ZEROD_RETURN_IF_ERROR(OfCheckpoint(context_.Reach(request_.from_checkpoint(), kRead)));
    }
    if (options_.registered) return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(IsAbsoluteOrUrl(options_.model)
                              ? context_.Reach(options_.model, kRead)
                              : ReachHubModel("--model", options_.model));
    if (options_.chat_template)
      ZEROD_RETURN_IF_ERROR(context_.Reach(*options_.chat_template, kRead));
    if (IsAbsoluteOrUrl(options_.adapter)) {
      ZEROD_RETURN_IF_ERROR(context_.Reach(options_.adapter, kRead));
    } else if (!options_.adapter.empty()) {
      ZEROD_RETURN_IF_ERROR(ReachHubModel("--adapter", options_.adapter));
    }
    for (const std::string& data : options_.more_data) ZEROD_RETURN_IF_ERROR(ReachData(data));
    if (options_.eval_data) ZEROD_RETURN_IF_ERROR(ReachData(*options_.eval_data));
    return ReachData(options_.data);
  }

  absl::Status OfCheckpoint(const absl::Status& status) const {
    return BlameRetention(status, request_.from_checkpoint());
  }

  // The task that this one replaces, or the rank of a job that was cancelled, may still hold it.
  absl::Status ClaimOut(OutFolder::Use use) {
    constexpr absl::Duration kPause = absl::Milliseconds(100);
    absl::Duration waited;
    const auto wait = [&] {
      // Again and again, since a line may be lost, and a restarted coordinator has forgotten it.
      if (waited % absl::Seconds(1) == absl::ZeroDuration()) {
        Doing(absl::StrCat(kPreparationWaits, "an earlier job or a `zerod train` to leave ",
                           options_.out));
      }
      absl::SleepFor(kPause);
      waited += kPause;
      return waited < kLockWait;
    };
    ZEROD_ASSIGN_OR_RETURN(out_, OutFolder::Claim(options_.out, use, wait));
    if (waited > absl::ZeroDuration()) Doing("Reading the model and the data");
    return absl::OkStatus();
  }

  absl::Status ReachData(const fs::path& data) {
    const fs::path base = DataBase(data);
    if (base == data || IsUrl(data.native())) return context_.Reach(base, kRead);
    ZEROD_RETURN_IF_ERROR(context_.Decline(context_.roots.Find(base, kRead).status()));
    const absl::StatusOr<DataFiles> matches = ListDataFiles(data);
    ZEROD_RETURN_IF_ERROR(context_.Decline(matches.status()));
    for (const fs::path& file : matches->files) ZEROD_RETURN_IF_ERROR(context_.Reach(file, kRead));
    return absl::OkStatus();
  }

  absl::Status ReachHubModel(std::string_view flag, const std::string& id) {
    if (!IsHubId(id)) {
      return absl::InvalidArgumentError(
          absl::StrCat(flag, " ", id, " is neither an absolute path on the workers nor a hub id"));
    }
    ZEROD_ASSIGN_OR_RETURN(const HubSettings hub, HubSettings::FromEnvironment());
    const fs::path repository = hub.cache / ("models--" + absl::StrReplaceAll(id, {{"/", "--"}}));
    return context_.Decline(context_.roots.CheckTree(repository, hub.offline ? kRead : kWrite));
  }

  // The slow part, which changes nothing that Abandon() would not undo.
  absl::Status ReadInputs(ConfigRequest config) {
    const StopSignals::Handler leave_nothing(context_.signals, [this] {
      out_->Abandon();
      context_.signals.Die();
    });
    // An empty folder, so that no hub id is taken for a path.
    if (chdir(out_->new_tokens().parent_path().c_str()) != 0) {
      return absl::ErrnoToStatus(errno, "cannot enter " + options_.out);
    }
    if (!request_.from_checkpoint().empty()) {
      Doing("Checking " + request_.from_checkpoint());
      absl::StatusOr<BorrowedCheckpoint> opened =
          BorrowedCheckpoint::Open(request_.from_checkpoint());
      if (!opened.ok()) return OfCheckpoint(opened.status());
      borrowed_ = *std::move(opened);
      ZEROD_ASSIGN_OR_RETURN(const bool needed, borrowed_->IsNeededBy(*out_));
      if (!needed) {
        borrowed_.reset();
        Note(absl::StrCat("--out has a later checkpoint than ", request_.from_checkpoint(),
                          ", and the job continues from that"));
      }
    }
    ZEROD_ASSIGN_OR_RETURN(job_, PrepareJob(options_, std::move(config),
                                            borrowed_ ? borrowed_->spec() : out_->earlier().spec,
                                            *out_, *this, request_.min_workers()));
    return context_.Decline(CheckJobPaths(job_.spec, context_.roots));
  }

  absl::Status Begin() {
    const EarlierJob& earlier = out_->earlier();
    *result().mutable_spec() = ToProto(job_.spec);
    *result().mutable_inheritance() = earlier.inheritance;
    result().set_plan(job_.plan);
    for (const std::string& warning : job_.warnings) Note(warning);
    if (borrowed_) {
      ZEROD_RETURN_IF_ERROR(OfCheckpoint(Borrow()));
    } else if (const std::optional<std::string> obstacle = earlier.Obstacle(job_.comparable())) {
      return out_->Refuse(*obstacle);
    } else if (out_->HoldsResultOf(job_.comparable())) {
      ZEROD_RETURN_IF_ERROR(out_->CompleteSummary());
      out_->NoteUnusedEvalData(job_.spec, *this);
      ZEROD_ASSIGN_OR_RETURN(*result().mutable_finished(), ReadResult(out_->path()));
      return absl::OkStatus();
    }
    const int64_t step = borrowed_ ? borrowed_->step() : earlier.step();
    ZEROD_ASSIGN_OR_RETURN(JobReport report, out_->OpenReport());
    ZEROD_RETURN_IF_ERROR(out_->Begin(job_.spec, *this));
    ZEROD_RETURN_IF_ERROR(report.RollBack(step));
    if (borrowed_) return absl::OkStatus();
    for (const std::string& note : earlier.ResumeNotes(job_.spec, report.steps())) {
      Note(note);
    }
    return absl::OkStatus();
  }

  absl::Status Borrow() {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> changes,
                           borrowed_->Changes(job_.comparable()));
    if (!changes.empty()) {
      Note(absl::StrCat("the job differs from the checkpoint's: ", absl::StrJoin(changes, "; ")));
    }
    const fs::path from = request_.from_checkpoint();
    fs::path metrics = IsUrl(from.native()) ? from.parent_path().parent_path() : from / "../..";
    metrics /= kMetricsFile;
    if (!context_.roots.Find(metrics, kRead).ok()) metrics.clear();
    Doing("Copying " + request_.from_checkpoint());
    ZEROD_ASSIGN_OR_RETURN(*result().mutable_inheritance(),
                           borrowed_->Lend(*out_, job_.comparable(), metrics));
    return absl::OkStatus();
  }

  const v1::PrepareTask& task_;
  const v1::JobRequest& request_;
  TaskContext& context_;
  TrainOptions options_;
  std::unique_ptr<OutFolder> out_;
  std::optional<BorrowedCheckpoint> borrowed_;
  PreparedJob job_;
  absl::Time told_ = absl::InfinitePast();
};

}  // namespace

void SettleHubEnvironment(const v1::PrepareTask& task, const Roots& roots) {
  // What is wrong here matters only to a download, which says so.
  const absl::StatusOr<HubSettings> hub = HubSettings::FromEnvironment();
  const absl::StatusOr<fs::path> root = roots.Find(LocalPath(task.request().out_dir()), kWrite);
  if (!hub.ok() || !root.ok()) return;
  const bool usable = roots.Find(hub->cache, hub->offline ? kRead : kWrite).ok();
  setenv("HF_HUB_CACHE", (usable ? hub->cache : *root / kHubCache).c_str(), /*overwrite=*/1);
  setenv("HF_TOKEN", hub->token.c_str(), /*overwrite=*/1);
  setenv("HF_TOKEN_PATH", "/dev/null", /*overwrite=*/1);
}

absl::Status Prepare(const v1::PrepareTask& task, TaskContext& context) {
  return BlameInput(Preparation(task, context).Run());
}

}  // namespace zerod
