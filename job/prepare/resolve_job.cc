#include "job/prepare/resolve_job.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "host/host.h"
#include "host/python.h"
#include "job/plan/memory_fit.h"
#include "job/prepare/job_data.h"

namespace zerod {
namespace {

constexpr int64_t kDefaultStallSeconds = 600;  // As PyTorch's time limit for NCCL.

int DefaultThreads(const TrainConfig& config, int workers) {
  // The bits depend on the threads, and must not depend on the number of workers.
  return config.reproducible ? 1 : std::max(InspectHost().cores / workers, 1);
}

// A config may leave the batch's shape to the number of workers. If that would change the shape of
// the `earlier` job, this resolves it with that job's number instead, and leaves that in `request`.
absl::StatusOr<ResolvedConfig> ResolveLike(const std::optional<JobSpec>& earlier,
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

}  // namespace

absl::Status CheckWithoutData(const std::optional<JobSpec>& earlier, ConfigRequest request) {
  // A long run, but never too long for any --epochs that some data would allow.
  constexpr int64_t kRowsInAll = 1 << 20;
  request.dataset_rows =
      kRowsInAll / std::llround(std::clamp<double>(request.epochs.value_or(1), 1, kRowsInAll));
  ZEROD_ASSIGN_OR_RETURN(const ResolvedConfig resolved, ResolveLike(earlier, request));
  ConfigRequest shortest = request;
  shortest.longest_row = 1;
  if (MeasureFit(shortest, resolved.config).fits()) return absl::OkStatus();
  return RequireFit(request, resolved.config);
}

absl::StatusOr<TrainConfig> ResolveJob(const TrainOptions& options, ConfigRequest request,
                                       const std::optional<JobSpec>& earlier, PreparedJob& job,
                                       std::optional<int> least_workers) {
  const int workers = request.workers;
  ZEROD_ASSIGN_OR_RETURN(ResolvedConfig resolved, ResolveLike(earlier, request));
  ZEROD_RETURN_IF_ERROR(RequireFit(request, resolved.config));
  if (least_workers) ZEROD_RETURN_IF_ERROR(FitOnFewer(*least_workers, request, resolved));
  if (!options.only_evaluates)
    std::ranges::copy(resolved.warnings, std::back_inserter(job.warnings));
  if (resolved.config.has_trackers && !MayRunPython()) {
    job.warnings.push_back(
        absl::StrCat("wandb and mlflow get no metrics from here: ", kPythonIsNotAllowed));
  }
  if (!options.gpus.why_none.empty()) {
    job.warnings.push_back("training on CPUs, since " + options.gpus.why_none);
  }
  JobSpec& spec = job.spec;
  spec.config_json = std::move(resolved.config_json);
  spec.only_evaluates = options.only_evaluates;
  spec.steps = options.only_evaluates ? 0 : resolved.steps;
  spec.keep_best = options.keeps_best();
  spec.patience = options.patience.value_or(0);
  spec.row_limit = resolved.row_limit;
  spec.shuffle = !options.no_shuffle;
  spec.export_precision = options.export_precision;
  spec.workers = workers;
  spec.threads = earlier ? earlier->threads
                         : options.threads.value_or(DefaultThreads(
                               resolved.config, options.workers_on_host.value_or(workers)));
  if (!options.threads && !resolved.config.reproducible) spec.most_threads = spec.threads;
  spec.batch_workers = request.batch_workers.value_or(workers);
  spec.fast_bf16 = request.fastest_precision == Precision::kBf16;
  spec.checkpoint_every = options.checkpoint_every.value_or(0);
  spec.eval_every = EvalInterval(options, spec.steps);
  if (options.checkpoint_seconds) spec.checkpoint_seconds = *options.checkpoint_seconds;
  if (options.keep_checkpoints) spec.keep_checkpoints = *options.keep_checkpoints;
  spec.replicate_every = options.only_evaluates ? kReplicateOff : options.replicate_every;
  spec.stall_seconds = options.stall_seconds.value_or(kDefaultStallSeconds);
  if (options.trace) {
    std::error_code error;
    spec.trace_file = std::filesystem::absolute(*options.trace, error).lexically_normal();
    if (error) {
      return absl::InvalidArgumentError(
          absl::StrCat("--trace ", *options.trace, ": ", error.message(), ". Name a file."));
    }
  }
  if (options.threads && *options.threads != spec.threads) {
    job.warnings.push_back(absl::StrCat("--threads ", *options.threads,
                                        " has no effect: a job keeps the ",
                                        Counted(spec.threads, "thread"), " that it began with"));
  }

  job.comparable_config = spec.config_json;
  if (earlier && earlier->steps != spec.steps) {
    request.steps = earlier->steps;
    request.epochs.reset();
    ZEROD_ASSIGN_OR_RETURN(const ResolvedConfig as_before, ResolveConfig(request));
    job.comparable_config = as_before.config_json;
  }
  return std::move(resolved.config);
}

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

}  // namespace zerod
