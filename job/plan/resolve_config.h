// From what a person typed to a config with every choice made.

#ifndef ZEROD_JOB_PLAN_RESOLVE_CONFIG_H_
#define ZEROD_JOB_PLAN_RESOLVE_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/spec/model_spec.h"

namespace zerod {

// Short spellings of --set. ResolveConfig() turns each into overrides, and checks its range.
struct ConfigFlags {
  std::optional<double> lr;  // The optimizer's learning rate, and its schedule's peak.
  std::optional<uint64_t> seed;
  std::optional<int> stage;
  std::optional<Precision> precision;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> micro_batch_size;
  std::optional<double> weight_decay;
  std::optional<int64_t> warmup_steps;
  std::optional<double> warmup_ratio;
  std::optional<std::string> schedule;  // Replaces the config's, but for its lengths.
  bool reproducible = false;
  bool recompute = false;
  bool offload = false;                  // The optimizer's state, and at stage 3 the weights too.
  std::optional<std::string> nvme_path;  // The same, to disk.
  std::optional<std::string> quantize;
  std::optional<double> worker_memory_gib;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::optional<double> lora_dropout;
  std::optional<std::string> lora_targets;  // Separated by commas, as are the next.
  std::optional<std::string> lora_modules_to_save;
};

struct ConfigRequest {
  std::optional<std::string> config_text;  // The content of --config.
  // Each --set, in order: KEY=VALUE, with a dotted key, and JSON or a bare string as the value.
  // One that contradicts `flags` is an error.
  std::vector<std::string> overrides;
  ConfigFlags flags;

  // At most one of the two. With neither, the run is one epoch.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  bool from_scratch = false;
  bool only_evaluates = false;
  std::optional<LoraConfig> adapter;  // That of --adapter. Only its dropout may be changed.
  int workers = 1;
  // Of a job that is resumed. It keeps its batch wherever the choice is zerod's, and its batch keys
  // may be read for the number of workers that it began with.
  std::optional<BatchShape> earlier_batch;
  std::optional<int> batch_workers;

  ModelSpec model;
  int64_t dataset_rows = 0;
  int64_t longest_row = 0;  // In tokens.

  Precision fastest_precision = Precision::kFp32;
  // The memory of one device: on a CPU, all of the machine's. It sizes the default micro-batch, so
  // pass a total, which is the same for every run, and not what is free. 0: unknown.
  int64_t device_memory_bytes = 0;
  // How many share that memory, or with `gpu_host` the machine, whose GPUs they take in turn.
  int workers_per_device = 1;

  struct GpuHost {
    int gpus = 1;
    int64_t memory_bytes = 0;  // For what is offloaded. 0: unknown.
  };
  std::optional<GpuHost> gpu_host;  // Set if the device is a GPU.
};

struct ResolvedConfig {
  // For JobSpec::config_json. Every value is explicit, and none depends on the number of workers.
  std::string config_json;
  TrainConfig config;  // `config_json`, parsed. It has an optimizer and a seed.
  int64_t steps = 0;
  std::optional<int64_t> row_limit;   // Set if the run is a number of epochs.
  std::vector<std::string> warnings;  // All that there are to show, a line each.
};

// With a config, a missing key has DeepSpeed's default, but a missing optimizer is AdamW, and
// "auto" is resolved as Hugging Face's Trainer does. With none, zerod's own defaults apply. A stage
// or a micro-batch that is not given is chosen to fit in memory, if any does. Every error is
// InvalidArgument, and names the key or the flag.
absl::StatusOr<ResolvedConfig> ResolveConfig(const ConfigRequest& request);

}  // namespace zerod

#endif  // ZEROD_JOB_PLAN_RESOLVE_CONFIG_H_
