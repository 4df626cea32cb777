// zerod plan: what `train` would do with the same flags, and whether it fits.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "core/status_macros.h"
#include "data/preview.h"
#include "host/subprocess.h"
#include "job/plan/memory_fit.h"
#include "job/plan/plan_report.h"
#include "job/prepare/job_data.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/job_model.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/train_flags.h"
#include "storage/files.h"

namespace zerod {
namespace {

struct PlanOptions {
  TrainOptions job;
  bool json = false;
};

// Standard output may be JSON, so it shows no progress.
class NotesOnly : public Observer {
 public:
  explicit NotesOnly(Console& console) : console_(console) {}

  void Doing(std::string_view /*what*/) override {}
  void Downloading(std::string_view /*file*/, int64_t /*bytes*/, int64_t /*total*/) override {}
  void Note(std::string_view text) override { console_.Note(text); }

 private:
  Console& console_;
};

// Someone who asks what a model needs may have neither the data nor the tokenizer yet.
absl::Status LookAtData(const TrainOptions& options, const std::filesystem::path& model_dir,
                        Plan& plan) {
  constexpr int64_t kAssumedRows = 1000;
  ConfigRequest& request = plan.request;
  ZEROD_ASSIGN_OR_RETURN(const DataRequest data, DataRequestFor(options, model_dir, request.model));
  request.dataset_rows = kAssumedRows;
  request.longest_row = data.example_row_tokens;
  plan.data =
      absl::StrCat("taken to be ", kAssumedRows, " rows of ", request.longest_row, " tokens");
  if (options.data.empty()) return absl::OkStatus();

  const absl::StatusOr<DataPreview> preview = PreviewData(data);
  if (!preview.ok()) {
    const std::string_view why = preview.status().message();
    if (IsFile(model_dir / "tokenizer.json") || !absl::StrContains(why, "tokenizer"))
      return preview.status();
    plan.warnings.push_back(absl::StrCat("the data was not read: ", why));
    return absl::OkStatus();
  }
  request.dataset_rows = preview->rows;
  request.longest_row = preview->longest_row;
  plan.data = preview->summary;
  plan.marked_row = preview->marked_row;
  plan.warnings = preview->warnings;
  return absl::OkStatus();
}

absl::StatusOr<Plan> MakePlan(TrainOptions options, Observer& observer) {
  Plan plan{.model = options.model};
  ZEROD_RETURN_IF_ERROR(FindGpus(options));
  options.rank_program = SiblingProgram("zerod");  // No rank runs, so none need be built.
  ZEROD_ASSIGN_OR_RETURN(plan.request, CheckOptions(options));
  ZEROD_ASSIGN_OR_RETURN(const FoundModel model, FindJobModel(options, /*earlier=*/{}, observer));
  plan.request.model = model.spec;
  ZEROD_RETURN_IF_ERROR(LookAtData(options, model.dir, plan));
  ZEROD_ASSIGN_OR_RETURN(plan.resolved, ResolveConfig(plan.request));
  plan.warnings.insert(plan.warnings.end(), plan.resolved.warnings.begin(),
                       plan.resolved.warnings.end());
  if (const absl::Status fit = RequireFit(plan.request, plan.resolved.config); !fit.ok()) {
    plan.warnings.emplace_back(fit.message());
  }
  return plan;
}

int ShowPlan(const PlanOptions& options, StopSignals& signals) {
  const StopSignals::Handler handler(signals, [&signals] { signals.Die(); });
  Console console;
  NotesOnly observer(console);
  const absl::StatusOr<Plan> plan = MakePlan(options.job, observer);
  if (!plan.ok()) {
    console.Note(plan.status().message());
    return absl::IsUnavailable(plan.status()) ? kExitFailed : kExitBadInput;
  }
  if (options.json) {
    console.Line(PlanToJson(*plan));
    return kExitDone;
  }
  console.Line(DescribePlan(*plan));
  for (const std::string& warning : plan->warnings) console.Note("warning: " + warning);
  return kExitDone;
}

}  // namespace

void AddPlanCommand(Commands& commands) {
  auto [app, options] = commands.Add<PlanOptions>(
      "plan", "Show the config that train would use, and the memory that it needs", ShowPlan);
  AddJobFlags(app, options.job);
  for (const char* name : {"--data", "--out"}) app.get_option(name)->required(false);
  app.add_flag("--json", options.json, "Print the plan as JSON");
  options.job.rank_program = SiblingProgram("zerod-rank");
  app.add_option("--rank-program", options.job.rank_program,
                 "Training program to ask which GPUs it can use (default: zerod-rank)")
      ->type_name("PATH");
}

}  // namespace zerod
