#include "job/prepare/prepare_job.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "data/chat/template_files.h"
#include "data/token_cache.h"
#include "data/tokenizer/unicode.h"
#include "host/host.h"
#include "host/python.h"
#include "host/subprocess.h"
#include "job/output/run_id.h"
#include "job/prepare/job_data.h"
#include "job/prepare/job_file.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/job_model.h"
#include "job/prepare/job_weights.h"
#include "job/prepare/out_needs.h"
#include "job/prepare/registered_job.h"
#include "models/hf/export_adapter.h"
#include "models/spec/lora_layout.h"
#include "storage/files.h"
#include "storage/objects/cache.h"

namespace zerod {
namespace {

// Its size is limited, since it travels in messages and in every manifest.
absl::StatusOr<std::string> ReadOwnTemplate(const std::string& path) {
  constexpr size_t kLargest = 256 << 10;
  ZEROD_ASSIGN_OR_RETURN(TemplateSource source, ReadTemplateFile(path));
  if (source.text.size() > kLargest || ValidUtf8Length(source.text) != source.text.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--chat-template ", path, " is over 256 KiB, or is not UTF-8. Name a Jinja template."));
  }
  return std::move(source.text);
}

std::string DescribePlan(const TrainOptions& options, const JobSpec& job, const TrainConfig& config,
                         const ModelSpec& model, const TokenCache& data) {
  const double tokens = static_cast<double>(config.batch.rows * config.batch.micro_batches) *
                        static_cast<double>(data.tokens()) / static_cast<double>(data.rows());
  const int64_t adapters = CountAdapterParameters(model, config.lora).value_or(0);
  return absl::StrFormat(
      "Training %s (%s parameters%s%s): ZeRO stage %d, %s%s, %s, %s of %s%.0f tokens",
      options.model, ShortCount(CountParameters(model)),
      options.from_scratch ? ", from scratch" : "",
      adapters > 0 ? absl::StrCat(", LoRA of ", ShortCount(adapters)) : "", config.zero.stage,
      PrecisionName(config.precision), config.fp8.enabled ? DescribeFp8(options) : "",
      DescribeWorkers(options, job.workers, job.threads), Counted(job.steps, "step"),
      data.tokens() == data.rows() * data.longest_row() ? "" : "about ", tokens);
}

// What follows for `workload` from its resolved config.
absl::Status SettleAdapter(const TrainOptions& options, const FoundModel& found,
                           const TrainConfig& config, BuiltInSpec& workload) {
  const bool has_lora = config.lora.rank > 0;
  if (options.no_merge && (!has_lora || options.from_scratch)) {
    return absl::InvalidArgumentError(
        "--no-merge needs --lora-rank or --adapter, and a base model with weights");
  }
  workload.omits_base = has_lora && !options.from_scratch;
  workload.no_merge = options.no_merge || (found.adapter && found.adapter->is_prompt);
  if (!workload.transformers) return absl::OkStatus();
  if (config.fp8.enabled) {
    return absl::InvalidArgumentError(
        "fp8.enabled is for the built-in models, and transformers runs this one");
  }
  if (!has_lora) return absl::OkStatus();
  const std::string base = options.from_scratch ? "" : workload.model_dir;
  if (found.adapter) {
    nlohmann::json peft = nlohmann::json::parse(WithBase(found.adapter->config, base));
    if (peft.contains("lora_dropout")) peft["lora_dropout"] = config.lora.dropout;
    workload.peft_config = peft.dump(2) + "\n";
  } else {
    ZEROD_ASSIGN_OR_RETURN(const Adapter adapter, Adapter::Of(found.spec, config.lora));
    workload.peft_config = PeftConfig(found.spec, adapter, base);
  }
  return absl::OkStatus();
}

absl::StatusOr<PreparedJob> PrepareBuiltInJob(const TrainOptions& options, ConfigRequest request,
                                              const std::optional<JobSpec>& earlier,
                                              const OutFolder& out, Observer& observer,
                                              std::optional<int> least_workers) {
  ZEROD_ASSIGN_OR_RETURN(FoundModel found, FindJobModel(options, earlier, out.scratch(), observer));
  const ModelSpec& model = request.model = found.spec;
  if (found.adapter) request.adapter = found.adapter->lora;
  if (model.outline && options.rank_program != SiblingProgram("zerod-rank") &&
      !options.workers_on_host) {
    return absl::InvalidArgumentError(
        "--rank-program is not used for a model that transformers runs");
  }
  ZEROD_ASSIGN_OR_RETURN(DataRequest data_request, DataRequestFor(options, found));

  request.longest_row = data_request.text_row_tokens;
  ZEROD_RETURN_IF_ERROR(CheckWithoutData(earlier, request));
  PreparedJob job;
  auto& workload = job.spec.workload.emplace<BuiltInSpec>();
  if (options.chat_template) {
    ZEROD_ASSIGN_OR_RETURN(workload.chat_template, ReadOwnTemplate(*options.chat_template));
  }
  ZEROD_RETURN_IF_ERROR(FixModel(options, out, found, job.spec, observer));

  data_request.model_dir = found.files_dir;
  ZEROD_ASSIGN_OR_RETURN(const JobData read,
                         PrepareJobData(options, data_request, out.new_tokens(), out.tokens(),
                                        earlier ? earlier->data_fingerprint : "", observer));
  workload.end_tokens = read.end_tokens;
  ZEROD_RETURN_IF_ERROR(CopyModelFiles(found, out));
  job.warnings = read.warnings;
  ZEROD_ASSIGN_OR_RETURN(const TokenCache data, TokenCache::Open(out.new_tokens()));
  job.spec.data_fingerprint = data.fingerprint();
  job.spec.data_parts = read.parts;
  if (options.keeps_best()) {
    ZEROD_ASSIGN_OR_RETURN(const TokenCache held_out,
                           TokenCache::Open(EvalCacheOf(out.new_tokens())));
    job.spec.eval_fingerprint = held_out.fingerprint();
  }

  request.dataset_rows = data.rows();
  request.longest_row = data.longest_row();
  workload.token_cache = out.tokens();
  if (options.evaluates()) workload.eval_cache = EvalCacheOf(out.tokens());
  if (options.only_evaluates) workload.eval_cache = out.tokens();
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig config,
                         ResolveJob(options, request, earlier, job, least_workers));
  ZEROD_RETURN_IF_ERROR(SettleAdapter(options, found, config, workload));
  if (!out.HoldsResultOf(job.spec) && !options.only_evaluates) {
    ZEROD_RETURN_IF_ERROR(CheckFreeSpace(out, job.spec, request, config, job.warnings));
  }
  job.spec.fitting_workers = FittingWorkers(options, request, config);
  job.plan = options.only_evaluates ? absl::StrCat("Evaluating ", options.model, " in ",
                                                   PrecisionName(config.precision))
                                    : DescribePlan(options, job.spec, config, model, data);
  if (model.outline) absl::StrAppend(&job.plan, "\n", DescribeImplementation(found));
  absl::StrAppend(&job.plan, "\n", read.summary);
  return job;
}

}  // namespace

// With a stream, so that it may be a pipe.
absl::StatusOr<std::string> ReadSettings(std::string_view flag, const std::string& path,
                                         std::string_view kind) {
  constexpr size_t kLargest = 1 << 20;
  std::string text(kLargest + 1, '\0');
  std::ifstream stream(path, std::ios::binary);
  if (stream.is_open()) stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    const char* why = std::strerror(errno);
    return absl::InvalidArgumentError(
        absl::StrCat(flag, " ", path, ": ", why, ". Name ", kind, "."));
  }
  text.resize(stream.gcount());
  if (text.size() <= kLargest) return text;
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " ", path, " is over 1 MiB. Name ", kind, "."));
}

absl::StatusOr<std::string> ReadConfig(const std::string& path) {
  if (path.starts_with('{') && !IsFile(path)) return path;
  return ReadSettings("--config", path, "a DeepSpeed JSON file");
}

absl::Status BlameInput(const absl::Status& status) {
  const bool users = absl::IsNotFound(status) || absl::IsPermissionDenied(status) ||
                     absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status);
  return {users ? absl::StatusCode::kInvalidArgument : status.code(), WithUrls(status.message())};
}

absl::StatusOr<ConfigRequest> CheckOptions(const TrainOptions& options) {
  if (!options.registered) ZEROD_RETURN_IF_ERROR(CheckDataOptions(options));
  for (const auto& [given, flag] : {std::pair(options.eval_every.has_value(), "--eval-every"),
                                    std::pair(options.keep_best, "--keep-best"),
                                    std::pair(options.patience.has_value(), "--patience")}) {
    if (!given || options.evaluates()) continue;
    return absl::InvalidArgumentError(absl::StrCat(flag, " needs --eval-data or --eval-fraction"));
  }
  const Host host = InspectHost();
  ConfigRequest request;
  if (options.config) {
    ZEROD_ASSIGN_OR_RETURN(request.config_text, ReadConfig(*options.config));
  }
  const int use = IsPythonProgram(options.rank_program) ? R_OK : X_OK;
  if (access(options.rank_program.c_str(), use) != 0 || !IsFile(options.rank_program)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the rank program ", options.rank_program,
                     " is not an executable file: check --rank-program"));
  }
  request.overrides = options.overrides;
  request.flags = options.flags;
  request.steps = options.steps;
  request.epochs = options.epochs;
  request.from_scratch = options.from_scratch;
  request.only_evaluates = options.only_evaluates;
  request.workers = options.workers.value_or(std::min(host.cores, 2));
  request.fastest_precision = host.fastest_precision;
  request.device_memory_bytes = host.memory_bytes;
  request.workers_per_device = request.workers;
  PlanForGpus(options, request);
  return request;
}

absl::StatusOr<PreparedJob> PrepareJob(const TrainOptions& options, ConfigRequest request,
                                       const std::optional<JobSpec>& earlier, const OutFolder& out,
                                       Observer& observer, std::optional<int> least_workers) {
  if (earlier) request.fastest_precision = earlier->fast_bf16 ? Precision::kBf16 : Precision::kFp32;
  ZEROD_ASSIGN_OR_RETURN(
      PreparedJob job,
      options.registered
          ? PrepareRegisteredJob(options, std::move(request), earlier)
          : PrepareBuiltInJob(options, std::move(request), earlier, out, observer, least_workers));
  job.spec.out_dir = out.stored();
  if (auto* inputs = std::get_if<BuiltInSpec>(&job.spec.workload)) {
    for (std::string* path : inputs->paths()) *path = WithUrls(*path);
  }
  job.plan = WithUrls(job.plan);
  for (std::string& warning : job.warnings) warning = WithUrls(warning);
  // A job that finds its result there shares it with the one that wrote it.
  job.spec.run_id = out.HoldsResultOf(job.spec) ? ReadRunId(out.path()) : NewRunId();
  std::ranges::move(CompareWithRecord(options, job.spec), std::back_inserter(job.warnings));
  ZEROD_RETURN_IF_ERROR(WriteNewFile(out.scratch() / kJobFile, RecordJob(options, job.spec)));
  return job;
}

}  // namespace zerod
