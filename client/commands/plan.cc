// zerod plan: what `train` would do with the same flags, and whether it fits.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "core/status_macros.h"
#include "data/preview.h"
#include "host/flags/flag_types.h"
#include "host/subprocess.h"
#include "job/plan/gpu_cards.h"
#include "job/plan/memory_fit.h"
#include "job/plan/plan_report.h"
#include "job/prepare/job_data.h"
#include "job/prepare/job_file.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/job_model.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/stored_inputs.h"
#include "job/prepare/train_flags.h"
#include "storage/files.h"

namespace zerod {
namespace {

struct PlanOptions {
  TrainOptions job;
  std::string gpu;
  std::optional<double> host_memory_gib;
  bool show_config = false;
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
absl::Status LookAtData(const TrainOptions& options, const FoundModel& model, Plan& plan) {
  constexpr int64_t kAssumedRows = 1000;
  ConfigRequest& request = plan.request;
  ZEROD_ASSIGN_OR_RETURN(const DataRequest data, DataRequestFor(options, model));
  request.dataset_rows = kAssumedRows;
  request.longest_row = data.example_row_tokens;
  plan.data =
      absl::StrCat("taken to be ", kAssumedRows, " rows of ", request.longest_row, " tokens");
  if (options.data.empty()) return absl::OkStatus();

  const absl::StatusOr<DataPreview> preview = PreviewData(data);
  if (!preview.ok()) {
    const std::string_view why = preview.status().message();
    if (IsFile(model.files_dir / "tokenizer.json") || !absl::StrContains(why, "tokenizer"))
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

// For machines of up to eight of the card that --gpu names.
absl::StatusOr<ConfigRequest> ImagineGpus(const PlanOptions& asked, TrainOptions& options) {
  constexpr int kMostOnAHost = 8;
  if (options.device == "cpu") return absl::InvalidArgumentError("--gpu contradicts --device cpu");
  const double host_gib = asked.host_memory_gib.value_or(0);
  if (asked.host_memory_gib && (host_gib <= 0 || host_gib > 1e6)) {
    return absl::InvalidArgumentError("--host-memory must be above 0, and at most 1e6");
  }
  ZEROD_ASSIGN_OR_RETURN(const Gpu card, FindGpuCard(asked.gpu));
  const int on_host = std::min(options.workers.value_or(1), kMostOnAHost);
  options.gpus.gpus.assign(on_host, card);
  ZEROD_ASSIGN_OR_RETURN(ConfigRequest request, CheckOptions(options));
  request.workers_per_device = on_host;
  request.gpu_host = {.gpus = on_host, .memory_bytes = std::llround(host_gib * 0x1p30)};
  return request;
}

absl::StatusOr<Plan> MakePlan(const PlanOptions& asked, Observer& observer) {
  TrainOptions options = asked.job;
  Plan plan{.model = options.model, .replicate_every = options.replicate_every};
  ZEROD_RETURN_IF_ERROR(DownloadInputs(options, observer, /*with_weights=*/false));
  if (asked.gpu.empty()) ZEROD_RETURN_IF_ERROR(FindGpus(options));
  options.rank_program = SiblingProgram("zerod");  // No rank runs, so none need be built.
  ZEROD_ASSIGN_OR_RETURN(plan.request,
                         asked.gpu.empty() ? CheckOptions(options) : ImagineGpus(asked, options));
  if (!options.gpus.gpus.empty()) plan.gpu = options.gpus.gpus[0].name;
  ZEROD_ASSIGN_OR_RETURN(const StagedPath scratch, StagedPath::Temporary());
  ZEROD_ASSIGN_OR_RETURN(const FoundModel model,
                         FindJobModel(options, /*earlier=*/{}, scratch.path(), observer));
  plan.request.model = model.spec;
  if (model.adapter) plan.request.adapter = model.adapter->lora;
  ZEROD_RETURN_IF_ERROR(LookAtData(options, model, plan));
  if (model.spec.outline) plan.warnings.push_back(DescribeImplementation(model));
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
  const absl::StatusOr<Plan> plan = MakePlan(options, observer);
  if (!plan.ok()) {
    console.Note(plan.status().message());
    return absl::IsUnavailable(plan.status()) ? kExitFailed : kExitBadInput;
  }
  if (options.json) {
    console.Line(PlanToJson(*plan));
    return kExitDone;
  }
  console.Line(DescribePlan(*plan, options.show_config));
  for (const std::string& warning : plan->warnings) console.Note("warning: " + warning);
  return kExitDone;
}

}  // namespace

void AddPlanCommand(Commands& commands) {
  auto [app, options] = commands.Add<PlanOptions>(
      "plan", "Say whether a job fits in memory, and what train would do", ShowPlan);
  CLI::Option* gpu = AddText(app, "--gpu", options.gpu, "NAME",
                             "Plan for this card, such as h100, a100-40 or rtx-4090, one for each "
                             "of --workers (default: this machine)");
  AddNumber(app, "--host-memory", options.host_memory_gib,
            "Memory of the machine with those cards (default: enough)")
      ->type_name("GIB")
      ->needs(gpu);
  app.add_flag("--show-config", options.show_config, "Also print the resolved config");
  app.add_flag("--json", options.json, "Print the plan as JSON");
  AddJobFileFlag(app);
  AddJobFlags(app, options.job);
  for (const char* name : {"--data", "--out"}) app.get_option(name)->required(false);
  app.footer("Example:\n  zerod plan --model Qwen/Qwen2.5-7B --gpu rtx-4090 --lora-rank 16");
  options.job.rank_program = SiblingProgram("zerod-rank");
  app.add_option("--rank-program", options.job.rank_program,
                 "Training program to ask which GPUs it can use (default: zerod-rank)")
      ->type_name("PATH");
}

}  // namespace zerod
