#include "prepare/prepare_job.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/job_bounds.h"
#include "core/model/lora_layout.h"
#include "core/number_text.h"
#include "core/plan/memory_fit.h"
#include "core/status_macros.h"
#include "host/host.h"
#include "prepare/job_data.h"
#include "prepare/job_gpus.h"
#include "prepare/registered_job.h"
#include "storage/files.h"
#include "worker/data/chat/template_files.h"
#include "worker/data/token_cache.h"
#include "worker/data/tokenizer/unicode.h"
#include "worker/models/folder/hub.h"
#include "worker/models/folder/job_files.h"
#include "worker/models/folder/model_folder.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::Status BadPath(std::string_view flag, std::string_view path, int error,
                     std::string_view fix) {
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " ", path, ": ", std::strerror(error), ". ", fix));
}

absl::StatusOr<fs::path> FindModel(const std::string& model, bool with_weights,
                                   Observer& observer) {
  absl::StatusOr<fs::path> dir =
      LocateModel(model, with_weights, [&](std::string_view file, int64_t done, int64_t total) {
        if (done > 0) observer.Downloading(file, done, total);  // Else it may be in the cache.
        return true;
      });
  observer.Doing("");
  return dir;
}

// Of the config and the start of each weight: enough to tell models apart, at no cost.
absl::StatusOr<std::string> FingerprintModel(const fs::path& dir, const ModelSpec& spec,
                                             bool with_weights) {
  ZEROD_ASSIGN_OR_RETURN(const std::string config, ReadFile(dir / "config.json"));
  absl::crc32c_t sum = absl::ComputeCrc32c(config);
  if (with_weights) {
    ZEROD_ASSIGN_OR_RETURN(const ModelWeights weights, ModelWeights::Open(dir, spec));
    for (const ParameterSpec& parameter : ListParameters(spec)) {
      std::vector<float> start(std::min<int64_t>(parameter.numel(), 1024));
      ZEROD_RETURN_IF_ERROR(weights.Read(parameter.name, 0, start));
      sum = absl::ExtendCrc32c(sum, AsBytes(std::span(start)));
    }
  }
  return absl::StrFormat("%08x", static_cast<uint32_t>(sum));
}

int DefaultThreads(const TrainConfig& config, int workers) {
  // The bits depend on the threads, and must not depend on the number of workers.
  return config.reproducible ? 1 : std::max(InspectHost().cores / workers, 1);
}

// A config may leave the batch's shape to the number of workers. If that would change the shape of
// the `earlier` job, this resolves it with that job's number instead, and leaves that in `request`.
absl::StatusOr<ResolvedConfig> ResolveLike(const std::optional<JobDescription>& earlier,
                                           ConfigRequest& request) {
  if (!earlier) return ResolveConfig(request);
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig before, ParseConfig(earlier->config_json, 1));
  request.earlier_batch = before.batch;
  absl::StatusOr<ResolvedConfig> resolved = ResolveConfig(request);
  const auto has_its_shape = [&before](const absl::StatusOr<ResolvedConfig>& now) {
    return now.ok() && now->config.batch.rows == before.batch.rows &&
           now->config.batch.micro_batches == before.batch.micro_batches;
  };
  if (has_its_shape(resolved)) return resolved;
  ConfigRequest as_before = request;
  as_before.batch_workers = earlier->batch_workers;
  absl::StatusOr<ResolvedConfig> kept = ResolveConfig(as_before);
  if (!has_its_shape(kept)) return resolved;
  request = std::move(as_before);
  return kept;
}

// The same job, with the same batch, after it has shrunk.
ConfigRequest OnFewer(ConfigRequest request, int workers) {
  request.batch_workers = request.batch_workers.value_or(request.workers);
  request.workers = workers;
  request.workers_per_device = std::min(request.workers_per_device, workers);
  return request;
}

// Makes `resolved` fit on the numbers of workers at which memory is shortest: the least, which has
// the largest shards, and the least that fills a machine. `request` becomes what gave the result.
absl::Status FitOnFewer(int least, ConfigRequest& request, ResolvedConfig& resolved) {
  const ConfigRequest sizes[] = {OnFewer(request, std::max(request.workers_per_device, least)),
                                 OnFewer(request, least)};
  for (const ConfigRequest& fewer : sizes) {
    if (MeasureFit(fewer, resolved.config).fits()) continue;
    request = fewer;
    ZEROD_ASSIGN_OR_RETURN(resolved, ResolveConfig(request));
  }
  for (const ConfigRequest& fewer : sizes) {
    const absl::Status fit = RequireFit(fewer, resolved.config);
    if (fit.ok()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("--min-workers ", least, " is too few: ", fit.message()));
  }
  return absl::OkStatus();
}

// For `zerod resize`.
WorkerCounts FittingWorkers(const TrainOptions& options, ConfigRequest request,
                            const TrainConfig& config) {
  const int most_on_a_device = request.workers_per_device < request.workers
                                   ? request.workers_per_device
                                   : options.workers_on_host.value_or(kMostLocalWorkers);
  return WorkerCounts::Where(std::max(request.workers, kMostLocalWorkers), [&](int workers) {
    request.workers = workers;
    request.workers_per_device = std::min(workers, most_on_a_device);
    return MeasureFit(request, config).fits();
  });
}

// Finds a wrong key, or a model that would not fit with any rows, before the weights are fetched
// and the data is read.
absl::Status TryWithoutData(const std::optional<JobDescription>& earlier, ConfigRequest request) {
  // A long run, but never too long for any --epochs that some data would allow.
  constexpr int64_t kRowsInAll = 1 << 20;
  request.dataset_rows =
      kRowsInAll / std::clamp<int64_t>(request.epochs.value_or(1), 1, kRowsInAll);
  ZEROD_ASSIGN_OR_RETURN(const ResolvedConfig resolved, ResolveLike(earlier, request));
  ConfigRequest shortest = request;
  shortest.longest_row = 1;
  if (MeasureFit(shortest, resolved.config).fits()) return absl::OkStatus();
  return RequireFit(request, resolved.config);
}

// For the job's description, which travels in messages and in every manifest.
absl::StatusOr<std::string> ReadOwnTemplate(const std::string& path) {
  constexpr size_t kLargest = 256 << 10;
  ZEROD_ASSIGN_OR_RETURN(TemplateSource source, ReadTemplateFile(path));
  if (source.text.size() > kLargest || ValidUtf8Length(source.text) != source.text.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--chat-template ", path, " is over 256 KiB, or is not UTF-8. Name a Jinja template."));
  }
  return std::move(source.text);
}

void Describe(const JobSpec& spec, JobDescription& description) {
  description.config_json = spec.config_json;
  description.export_dtype = PrecisionName(spec.export_precision);
  description.from_scratch = spec.from_scratch;
  description.shuffle = spec.shuffle;
  description.steps = spec.steps;
  description.row_limit = spec.row_limit;
  description.threads = spec.threads;
}

std::string DescribePlan(const TrainOptions& options, const JobSpec& job, const TrainConfig& config,
                         const ModelSpec& model, const TokenCache& data) {
  const double tokens = static_cast<double>(config.batch.rows * config.batch.micro_batches) *
                        static_cast<double>(data.tokens()) / static_cast<double>(data.rows());
  const int64_t adapters = CountAdapterParameters(model, config.lora).value_or(0);
  return absl::StrFormat(
      "Training %s (%s parameters%s%s): ZeRO stage %d, %s%s, %s, %s of %s%.0f tokens",
      options.model, ShortCount(CountParameters(model)), job.from_scratch ? ", from scratch" : "",
      adapters > 0 ? absl::StrCat(", LoRA of ", ShortCount(adapters)) : "", config.zero.stage,
      PrecisionName(config.precision), config.fp8.enabled ? DescribeFp8(options) : "",
      DescribeWorkers(options, job.workers, job.threads), Counted(job.steps, "step"),
      data.tokens() == data.rows() * data.longest_row() ? "" : "about ", tokens);
}

}  // namespace

// With a stream, so that the config may come from a pipe.
absl::StatusOr<std::string> ReadConfig(const std::string& path) {
  constexpr size_t kLargest = 1 << 20;
  std::string text(kLargest + 1, '\0');
  std::ifstream stream(path, std::ios::binary);
  if (stream.is_open()) stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    return BadPath("--config", path, errno, "Name a DeepSpeed JSON file.");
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
  if (access(options.rank_program.c_str(), X_OK) != 0 || !IsFile(options.rank_program)) {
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
                                       const std::optional<JobDescription>& earlier,
                                       const fs::path& new_tokens, const fs::path& tokens,
                                       Observer& observer, std::optional<int> least_workers) {
  if (options.registered) return PrepareRegisteredJob(options, std::move(request), earlier);
  ZEROD_ASSIGN_OR_RETURN(fs::path dir, FindModel(options.model, /*with_weights=*/false, observer));
  ZEROD_ASSIGN_OR_RETURN(request.model, ReadModelSpec(dir));
  const ModelSpec& model = request.model;
  ZEROD_ASSIGN_OR_RETURN(DataRequest data_request, DataRequestFor(options, dir, model));

  if (earlier) request.fastest_precision = earlier->fast_bf16 ? Precision::kBf16 : Precision::kFp32;

  request.longest_row = data_request.text_row_tokens;
  ZEROD_RETURN_IF_ERROR(TryWithoutData(earlier, request));
  std::optional<std::string> own_template;
  if (options.chat_template) {
    ZEROD_ASSIGN_OR_RETURN(own_template, ReadOwnTemplate(*options.chat_template));
  }

  PreparedJob job;
  JobDescription& description = job.comparable;
  if (!options.from_scratch) {
    ZEROD_ASSIGN_OR_RETURN(dir, FindModel(options.model, /*with_weights=*/true, observer));
  }
  ZEROD_ASSIGN_OR_RETURN(description.model_fingerprint,
                         FingerprintModel(dir, model, !options.from_scratch));

  data_request.model_dir = dir;
  ZEROD_ASSIGN_OR_RETURN(const JobData read,
                         PrepareJobData(options, data_request, new_tokens, tokens, observer));
  job.warnings = read.warnings;
  ZEROD_ASSIGN_OR_RETURN(const TokenCache data, TokenCache::Open(new_tokens));
  description.data_fingerprint = data.fingerprint();

  request.dataset_rows = data.rows();
  request.longest_row = data.longest_row();
  description.model_dir = dir;
  ZEROD_ASSIGN_OR_RETURN(description.model_config, ReadFile(dir / "config.json"));
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig config,
                         ResolveJob(options, request, earlier, job, least_workers));
  if (own_template) job.spec.description[kChatTemplateKey] = *std::move(own_template);
  job.spec.description[kFittingWorkersKey] = FittingWorkers(options, request, config).Format();
  job.spec.token_cache = tokens;
  if (options.eval_data) job.spec.eval_cache = EvalCacheOf(tokens);
  job.plan = DescribePlan(options, job.spec, config, model, data);
  absl::StrAppend(&job.plan, "\n", read.summary);
  return job;
}

absl::StatusOr<TrainConfig> ResolveJob(const TrainOptions& options, ConfigRequest request,
                                       const std::optional<JobDescription>& earlier,
                                       PreparedJob& job, std::optional<int> least_workers) {
  JobDescription& description = job.comparable;
  const int workers = request.workers;
  ZEROD_ASSIGN_OR_RETURN(ResolvedConfig resolved, ResolveLike(earlier, request));
  ZEROD_RETURN_IF_ERROR(RequireFit(request, resolved.config));
  if (least_workers) ZEROD_RETURN_IF_ERROR(FitOnFewer(*least_workers, request, resolved));
  job.warnings.insert(job.warnings.end(), resolved.warnings.begin(), resolved.warnings.end());
  if (!options.gpus.why_none.empty()) {
    job.warnings.push_back("training on CPUs, since " + options.gpus.why_none);
  }
  job.spec = {.config_json = std::move(resolved.config_json),
              .model_dir = options.registered ? "" : description.model_dir,
              .from_scratch = options.from_scratch,
              .export_precision = options.export_precision,
              .steps = resolved.steps,
              .row_limit = resolved.row_limit,
              .shuffle = !options.no_shuffle,
              .workers = workers,
              .threads = earlier ? earlier->threads
                                 : options.threads.value_or(DefaultThreads(
                                       resolved.config, options.workers_on_host.value_or(workers))),
              .checkpoint_every = options.checkpoint_every.value_or(0)};
  JobSpec& spec = job.spec;
  spec.eval_every = EvalInterval(options, spec.steps);
  if (options.checkpoint_seconds) spec.checkpoint_seconds = *options.checkpoint_seconds;
  if (options.keep_checkpoints) spec.keep_checkpoints = *options.keep_checkpoints;
  if (options.trace) {
    std::error_code error;
    spec.trace_file = fs::absolute(*options.trace, error).lexically_normal();
    if (error) return BadPath("--trace", *options.trace, error.value(), "Name a file.");
  }
  if (options.threads && *options.threads != spec.threads) {
    job.warnings.push_back(absl::StrCat("--threads ", *options.threads,
                                        " has no effect: a job keeps the ",
                                        Counted(spec.threads, "thread"), " that it began with"));
  }

  description.batch_workers = request.batch_workers.value_or(workers);
  description.fast_bf16 = request.fastest_precision == Precision::kBf16;
  Describe(spec, description);
  spec.description = description.ToMap();
  if (!options.threads && !resolved.config.reproducible) {
    spec.description[kMostThreadsKey] = absl::StrCat(spec.threads);
  }
  if (earlier && earlier->steps != spec.steps) {
    request.steps = earlier->steps;
    request.epochs.reset();
    ZEROD_ASSIGN_OR_RETURN(const ResolvedConfig as_before, ResolveConfig(request));
    description.config_json = as_before.config_json;
  }
  return std::move(resolved.config);
}

}  // namespace zerod
