#include "job/plan/memory_fit.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/config/config_values.h"
#include "core/shard_layout.h"
#include "core/status_macros.h"
#include "models/spec/lora_layout.h"

namespace zerod {
namespace {

constexpr int64_t kSuggestedLoraRank = 8;
constexpr int kMostSuggestedWorkers = 4096;
// An allowance, not a measurement: CUDA's context and kernels, cuBLAS's and NCCL's buffers, and
// the half GiB of logits that the output layer takes at a time there.
constexpr int64_t kGpuProgramBytes = int64_t{2} << 30;
// NCCL's buffers for sending to and receiving from one other GPU of the host, by its source.
constexpr int64_t kNcclPeerBytes = int64_t{384} << 20;

MemoryFit MeasureGpuFit(const ConfigRequest& request, const ConfigRequest::GpuHost& host,
                        const TrainConfig& config) {
  MemoryFit fit{
      .needed = EstimateMemory(request.model, config, request.workers, request.longest_row,
                               /*on_gpu=*/true),
      .available = config.worker_memory_bytes,
      .on_gpu = true};
  const int on_host = std::max(request.workers_per_device, 1);
  fit.needed.program = kGpuProgramBytes + kNcclPeerBytes * (std::min(on_host, host.gpus) - 1);
  if (!fit.available && request.device_memory_bytes > 0) {
    fit.available = request.device_memory_bytes / DivideUp(on_host, host.gpus);
  }
  if (!config.worker_memory_bytes && host.memory_bytes > 0) {
    fit.host_available = host.memory_bytes / on_host;
  }
  return fit;
}

// The flags that turn `from` into `to`, which differs only in how it uses memory.
std::string FlagsFor(const ConfigRequest& request, const TrainConfig& from, const TrainConfig& to) {
  std::string flags;
  if (to.zero.stage != from.zero.stage) absl::StrAppend(&flags, " --stage ", to.zero.stage);
  if (to.recompute != from.recompute) absl::StrAppend(&flags, " --recompute");
  if (to.batch.rows == from.batch.rows) return flags;
  absl::StrAppend(&flags, " --micro-batch-size ", to.batch.rows);
  if (request.config_text || !request.overrides.empty()) {
    absl::StrAppend(&flags, " --batch-size ", from.batch.rows * from.batch.micro_batches, " --set ",
                    kAccumulationKey, "=null");
  }
  return flags;
}

// The cheapest change that makes `config` fit and trains the same: a higher stage costs traffic, a
// smaller micro-batch some efficiency, and recomputation a second forward pass.
std::optional<std::string> FindFlags(const ConfigRequest& request, const TrainConfig& config) {
  const int64_t batch = config.batch.rows * config.batch.micro_batches;
  TrainConfig trial = config;
  for (const bool recompute : {config.recompute, true}) {
    trial.recompute = recompute;
    for (int64_t rows = config.batch.rows;; rows = LargestDivisor(batch, rows / 2)) {
      trial.batch = {rows, batch / rows};
      for (trial.zero.stage = config.zero.stage; trial.zero.stage <= 3; ++trial.zero.stage) {
        if (MeasureFit(request, trial).fits()) return FlagsFor(request, config, trial);
      }
      if (rows == 1) break;
    }
  }
  return std::nullopt;
}

std::optional<std::string> WithOffload(const ConfigRequest& request, const TrainConfig& config,
                                       Offload offload) {
  if (offload == Offload::kHost && !request.gpu_host) return std::nullopt;
  // Each stage's offload is tried before a smaller micro-batch, since it frees far more.
  for (const bool alone : {true, false}) {
    for (int stage = std::max(config.zero.stage, 1); stage <= 3; ++stage) {
      const std::optional<std::string> flags =
          FindFlags(request, WithLayout(config, stage, offload));
      if (!flags || (alone && !flags->empty())) continue;
      const bool names_stage = stage == config.zero.stage || absl::StrContains(*flags, "--stage");
      return absl::StrCat(offload == Offload::kHost ? " --offload" : " --nvme-path DIR",
                          names_stage ? "" : absl::StrCat(" --stage ", stage), *flags);
    }
  }
  return std::nullopt;
}

std::optional<std::string> WithFewerWorkers(ConfigRequest request, const TrainConfig& config) {
  if (config.worker_memory_bytes || request.workers_per_device < request.workers) {
    return std::nullopt;
  }
  while (request.workers > 1) {
    request.workers_per_device = request.workers /= 2;
    if (const std::optional<std::string> flags = FindFlags(request, config)) {
      return absl::StrCat(" --workers ", request.workers, *flags);
    }
  }
  return std::nullopt;
}

std::optional<std::string> With8BitMoments(const ConfigRequest& request, TrainConfig config) {
  if (!config.optimizer || config.optimizer->kind != OptimizerConfig::Kind::kAdamW)
    return std::nullopt;
  config.optimizer->kind = OptimizerConfig::Kind::kAdamW8bit;
  const std::optional<std::string> flags = FindFlags(request, config);
  return flags ? std::optional(" --set optimizer.type=AdamW8bit" + *flags) : std::nullopt;
}

// With a base of 4 bits only if that is needed.
std::optional<std::string> WithLora(const ConfigRequest& request, TrainConfig config) {
  if (config.quantize || request.from_scratch || request.only_evaluates) return std::nullopt;
  std::string added;
  if (config.lora.rank == 0) {
    config.lora.rank = kSuggestedLoraRank;
    if (!ListAdapterParameters(request.model, config.lora).ok()) return std::nullopt;
    added = absl::StrCat(" --lora-rank ", kSuggestedLoraRank);
    if (const std::optional<std::string> flags = FindFlags(request, config)) return added + *flags;
  }
  config.quantize = true;
  const std::optional<std::string> flags = FindFlags(request, config);
  return flags ? std::optional(added + " --quantize nf4" + *flags) : std::nullopt;
}

std::optional<std::string> WithMoreMachines(ConfigRequest request, TrainConfig config,
                                            int64_t available) {
  config.worker_memory_bytes = available;
  while (request.workers <= kMostSuggestedWorkers / 2) {
    request.workers *= 2;
    if (const std::optional<std::string> flags = FindFlags(request, config)) {
      return absl::StrCat(" --workers ", request.workers, *flags, " on a cluster with ",
                          FormatGiB(available), " for each");
    }
  }
  return std::nullopt;
}

std::string Advise(const ConfigRequest& request, const TrainConfig& config, int64_t available) {
  std::optional<std::string> here = FindFlags(request, config);
  if (!here) here = WithFewerWorkers(request, config);
  if (!here) here = WithOffload(request, config, Offload::kHost);
  if (here) return absl::StrCat("It would fit with", *here);
  std::vector<std::string> ways;
  for (const std::optional<std::string>& way :
       {With8BitMoments(request, config), WithLora(request, config),
        WithOffload(request, config, Offload::kDisk),
        WithMoreMachines(request, config, available)}) {
    if (way) ways.push_back(*way);
  }
  if (ways.empty()) return "It needs workers with more memory, or a lower --seq-len";
  return absl::StrCat("It would fit with", absl::StrJoin(ways, ", or with"));
}

}  // namespace

MemoryFit MeasureFit(const ConfigRequest& request, TrainConfig config) {
  if (request.only_evaluates) config.optimizer.reset();
  if (request.gpu_host) return MeasureGpuFit(request, *request.gpu_host, config);
  MemoryFit fit{EstimateMemory(request.model, config, request.workers, request.longest_row),
                config.worker_memory_bytes};
  if (!fit.available && request.device_memory_bytes > 0) {
    fit.available = kLibraryBytes + (request.device_memory_bytes - kLibraryBytes) /
                                        std::max(request.workers_per_device, 1);
  }
  return fit;
}

TrainConfig WithLayout(TrainConfig config, int stage, Offload offload) {
  ZeroConfig& zero = config.zero;
  zero.stage = stage;
  zero.offload_optimizer = offload != Offload::kNone && stage >= 1;
  zero.offload_param = offload != Offload::kNone && stage == 3;
  zero.optimizer_path = offload == Offload::kDisk && zero.offload_optimizer ? "DIR" : "";
  zero.param_path = offload == Offload::kDisk && zero.offload_param ? "DIR" : "";
  return config;
}

absl::Status FitInMemory(const ConfigRequest& request, OpenChoices open, FlatJson& values,
                         std::vector<std::string>& warnings) {
  const int workers = request.batch_workers.value_or(request.workers);
  FlatJson trial = values;
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig first, InterpretConfig(trial, workers));
  ZEROD_RETURN_IF_ERROR(ListAdapterParameters(request.model, first.lora).status());
  const MemoryFit at_first = MeasureFit(request, first);
  const int64_t batch = first.batch.rows * first.batch.micro_batches;
  const FlatJson given = values;
  MemoryFit best = at_first;
  for (int64_t rows = first.batch.rows; !best.fits(); rows = LargestDivisor(batch, rows / 2)) {
    for (int stage = first.zero.stage; stage <= (open.stage ? 3 : first.zero.stage); ++stage) {
      FlatJson choice = given;
      if (open.stage) choice[std::string(kStageKey)] = JsonLeaf::Whole(stage);
      if (open.micro_batch) choice[std::string(kMicroBatchKey)] = JsonLeaf::Whole(rows);
      trial = choice;
      ZEROD_ASSIGN_OR_RETURN(const TrainConfig config, InterpretConfig(trial, workers));
      const MemoryFit fit = MeasureFit(request, config);
      if (!fit.fits() && fit.device_bytes() >= best.device_bytes()) continue;
      best = fit;
      values = std::move(choice);
      if (!fit.fits()) continue;
      warnings.push_back(absl::StrCat("at stage ", first.zero.stage, " with micro-batches of ",
                                      first.batch.rows, ", a worker would need ",
                                      FormatGiB(at_first.device_bytes()), " of its ",
                                      FormatGiB(fit.available.value_or(0)), ": using stage ", stage,
                                      " and micro-batches of ", rows));
      break;
    }
    if (!open.micro_batch || rows == 1) break;
  }
  return absl::OkStatus();
}

absl::Status RequireFit(const ConfigRequest& request, const TrainConfig& config) {
  const MemoryFit fit = MeasureFit(request, config);
  if (fit.fits()) return absl::OkStatus();
  const WorkerMemory& needed = fit.needed;
  const double gib = std::ceil(static_cast<double>(fit.device_bytes()) / 0x1p30);
  if (!fit.fits_host()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the job does not fit in the host's memory: each of %d worker(s) offloads about %s and has "
        "%s there. Use more machines, or offload less. To try it as it is, add --worker-memory "
        "%.0f",
        request.workers, FormatGiB(needed.offloaded), FormatGiB(*fit.host_available), gib));
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "the job does not fit in memory: at stage %d, each of %d worker(s) needs about %s (%s for "
      "the weights, gradients and optimizer, %s for activations) and has %s. %s. To try it as it "
      "is, add --worker-memory %.0f",
      config.zero.stage, request.workers, FormatGiB(fit.device_bytes()),
      FormatGiB(needed.weights + needed.gradients + needed.optimizer -
                (needed.total() - fit.device_bytes())),
      FormatGiB(needed.activations), FormatGiB(*fit.available),
      Advise(request, config, *fit.available), gib));
}

std::string ExplainOutOfMemory(const ConfigRequest& request, TrainConfig config,
                               int64_t available) {
  const MemoryFit fit = MeasureFit(request, config);
  const int64_t needed = fit.device_bytes();
  // If the estimate said that it fits, it is too low, by a margin that nobody knows.
  const bool foreseen = needed > available;
  config.worker_memory_bytes = foreseen ? available : needed / 5 * 4;
  return absl::StrFormat(
      "at stage %d with micro-batches of %d, a worker needs %s %s (%s for activations) and had "
      "%s%s. %s",
      config.zero.stage, config.batch.rows, foreseen ? "about" : "more than the estimated",
      FormatGiB(needed), FormatGiB(fit.needed.activations), FormatGiB(available),
      foreseen ? "" : ", so allow for a quarter more",
      Advise(request, config, *config.worker_memory_bytes));
}

std::string FormatGiB(int64_t bytes) {
  return absl::StrFormat("%.2f GiB", static_cast<double>(bytes) / 0x1p30);
}

}  // namespace zerod
