#include "job/prepare/prepare_job.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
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
#include "job/output/run_id.h"
#include "job/prepare/job_data.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/job_model.h"
#include "job/prepare/out_needs.h"
#include "job/prepare/registered_job.h"
#include "models/spec/lora_layout.h"
#include "storage/files.h"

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

absl::StatusOr<PreparedJob> PrepareBuiltInJob(const TrainOptions& options, ConfigRequest request,
                                              const std::optional<JobSpec>& earlier,
                                              const OutFolder& out, Observer& observer,
                                              std::optional<int> least_workers) {
  ZEROD_ASSIGN_OR_RETURN(FoundModel found, FindJobModel(options, earlier, observer));
  const ModelSpec& model = request.model = found.spec;
  ZEROD_ASSIGN_OR_RETURN(DataRequest data_request, DataRequestFor(options, found.dir, model));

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

  request.dataset_rows = data.rows();
  request.longest_row = data.longest_row();
  workload.token_cache = out.tokens();
  if (options.eval_data) workload.eval_cache = EvalCacheOf(out.tokens());
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig config,
                         ResolveJob(options, request, earlier, job, least_workers));
  if (!out.HoldsResultOf(job.spec)) {
    ZEROD_RETURN_IF_ERROR(CheckFreeSpace(out, job.spec, model, config, job.warnings));
  }
  job.spec.fitting_workers = FittingWorkers(options, request, config);
  job.plan = DescribePlan(options, job.spec, config, model, data);
  absl::StrAppend(&job.plan, "\n", read.summary);
  return job;
}

}  // namespace

// With a stream, so that the config may come from a pipe.
absl::StatusOr<std::string> ReadConfig(const std::string& path) {
  constexpr size_t kLargest = 1 << 20;
  std::string text(kLargest + 1, '\0');
  std::ifstream stream(path, std::ios::binary);
  if (stream.is_open()) stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    const char* why = std::strerror(errno);
    return absl::InvalidArgumentError(
        absl::StrCat("--config ", path, ": ", why, ". Name a DeepSpeed JSON file."));
  }
  text.resize(stream.gcount());
  if (text.size() <= kLargest) return text;
  return absl::InvalidArgumentError(
      absl::StrCat("--config ", path, " is over 1 MiB. Name a DeepSpeed JSON file."));
}

absl::Status BlameInput(const absl::Status& status) {
  const bool users = absl::IsNotFound(status) || absl::IsPermissionDenied(status) ||
                     absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status);
  return users ? absl::InvalidArgumentError(status.message()) : status;
}

absl::StatusOr<ConfigRequest> CheckOptions(const TrainOptions& options) {
  if (!options.registered) ZEROD_RETURN_IF_ERROR(CheckDataOptions(options));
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
  job.spec.out_dir = out.path();
  // A job that finds its result there shares it with the one that wrote it.
  job.spec.run_id = out.HoldsResultOf(job.spec) ? ReadRunId(out.path()) : NewRunId();
  return job;
}

}  // namespace zerod
