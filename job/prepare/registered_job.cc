#include "job/prepare/registered_job.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "host/subprocess.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/program_query.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

// Only a rank ever sees the model. This stands in for it where the config says "auto".
ModelSpec StandInModel() {
  ModelSpec model;
  model.vocab = model.max_positions = model.intermediate = model.layers = 1;
  model.heads = model.kv_heads = 1;
  model.hidden = model.head_dim = 1024;
  return model;
}

std::string Bare(std::string_view name) {
  return std::string(absl::StripPrefix(name, kRegisteredPrefix));
}

absl::Status RequireAmong(const std::vector<std::string>& known, std::string_view flag,
                          const std::string& name, const std::string& program) {
  if (std::ranges::count(known, name) > 0) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(flag, ": ", program, " has not registered '", name,
                                          "'. It has ",
                                          known.empty() ? "none" : absl::StrJoin(known, ", ")));
}

absl::Status RefuseWhatIsBuiltIn(const TrainOptions& options, const TrainConfig& config) {
  const std::pair<bool, const char*> settings[] = {
      {options.revision.has_value(), "--revision"},
      {options.from_scratch, "--from-scratch"},
      {options.implementation != TrainOptions::Implementation::kAuto, "--implementation"},
      {options.trust_remote_code, "--trust-remote-code"},
      {!options.adapter.empty(), "--adapter"},
      {!options.add_tokens.empty(), "--add-tokens"},
      {options.no_merge, "--no-merge"},
      {!options.more_data.empty(), "a second --data"},
      {!options.data_weights.empty(), "--data-weights"},
      {options.eval_fraction.has_value(), "--eval-fraction"},
      {options.seq_len.has_value(), "--seq-len"},
      {options.no_packing, "--no-packing"},
      {options.data_format != DataFormat::kAuto, "--data-format"},
      {!options.columns.empty(), "a column's flag"},
      {options.chat_template.has_value(), "--chat-template"},
      {!options.template_kwargs.empty(), "--chat-template-kwargs"},
      {!options.split.empty(), "--split"},
      {!options.eval_split.empty(), "--eval-split"},
      {config.lora.rank > 0, "LoRA"},
      {config.recompute, "--recompute"},
      {config.fp8.enabled, "fp8.enabled"}};
  for (const auto& [given, name] : settings) {
    if (!given) continue;
    return absl::InvalidArgumentError(absl::StrCat(name, " is for the built-in models. For ",
                                                   options.model, ", its own code decides that."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FindRegistered(TrainOptions& options) {
  const bool insists = options.model.starts_with(kRegisteredPrefix);
  const bool may_be = IsTag(options.model) && !IsDirectory(options.model) &&
                      options.rank_program != SiblingProgram("zerod-rank");
  if (!insists && !may_be) return absl::OkStatus();
  const ProgramSpec found{.model = Bare(options.model),
                          .data = Bare(options.data),
                          .eval_data = Bare(options.eval_data.value_or(""))};
  std::vector<std::string> to_open = {found.data, found.eval_data};
  std::erase_if(to_open, [](const std::string& name) { return !IsTag(name); });
  const std::string& program = options.rank_program;
  ZEROD_ASSIGN_OR_RETURN(const Catalog catalog, QueryProgram(program, to_open));
  if (!insists && catalog.models.empty()) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(RequireAmong(catalog.models, "--model", found.model, program));
  ZEROD_RETURN_IF_ERROR(RequireAmong(catalog.data, "--data", found.data, program));
  if (options.eval_data) {
    ZEROD_RETURN_IF_ERROR(RequireAmong(catalog.data, "--eval-data", found.eval_data, program));
  }
  const Catalog::Opened& data = catalog.opened.at(found.data);
  options.registered = {
      .names = found,
      .rows = data.rows,
      .fingerprint = RegisteredDataFingerprint(found.data, data.rows, data.version)};
  return absl::OkStatus();
}

absl::StatusOr<PreparedJob> PrepareRegisteredJob(const TrainOptions& options, ConfigRequest request,
                                                 const std::optional<JobSpec>& earlier) {
  const auto [names, rows, fingerprint] = options.registered.value_or(TrainOptions::Registered());
  request.model = StandInModel();
  request.from_scratch = true;  // For the default learning rate.
  request.dataset_rows = rows;
  request.longest_row = 1;

  PreparedJob job;
  JobSpec& spec = job.spec;
  spec.workload = names;
  spec.model_fingerprint = spec.model_name();
  spec.data_fingerprint = fingerprint;
  if (options.keeps_best()) spec.eval_fingerprint = names.eval_data;
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig config,
                         ResolveJob(options, std::move(request), earlier, job));
  ZEROD_RETURN_IF_ERROR(RefuseWhatIsBuiltIn(options, config));
  job.plan = absl::StrFormat(
      "Training %s on %s (%s): ZeRO stage %d, %s, %s, %s of %s", names.model, names.data,
      Counted(rows, "row"), config.zero.stage, PrecisionName(config.precision),
      DescribeWorkers(options, spec.workers, spec.threads), Counted(spec.steps, "step"),
      Counted(config.batch.rows * config.batch.micro_batches, "row"));
  return job;
}

}  // namespace zerod
