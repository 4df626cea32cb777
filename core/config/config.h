// A training config: DeepSpeed's JSON, checked and with every default filled in.

#ifndef ZEROD_CORE_CONFIG_CONFIG_H_
#define ZEROD_CORE_CONFIG_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

enum class Precision { kFp32, kBf16, kFp16 };

// "fp32", "bf16" or "fp16".
std::string_view PrecisionName(Precision precision);
std::optional<Precision> PrecisionFromName(std::string_view name);

struct OptimizerConfig {
  // kAdam adds the weight decay to the gradient; kAdamW applies it to the weight.
  enum class Kind { kAdam, kAdamW, kSgd, kLion, kAdagrad, kAdamW8bit, kMuon, kLamb };

  Kind kind = Kind::kAdamW;
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool bias_correction = true;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  // Of Adagrad.
  double lr_decay = 0;
  double initial_accumulator = 0;
  // Of LAMB: the bounds of a tensor's trust ratio.
  double min_coeff = 0.01;
  double max_coeff = 10;
  // Of Muon: the learning rates of the matrices and of the rest, as multiples of `lr`.
  double muon_lr_scale = 1;
  double adam_lr_scale = 1;

  bool operator==(const OptimizerConfig&) const = default;
};

// The settings for one parameter. Muon leaves vectors, embeddings and the output layer to AdamW.
OptimizerConfig ForParameter(OptimizerConfig config, std::string_view name, size_t dimensions);

// What OneCycle has beyond a rise from ScheduleConfig::min_lr to `max_lr` in `warmup_steps`, and a
// fall that ends at `total_steps`.
struct CycleConfig {
  // The rise and the fall are made of this many stairs. 0: a slope.
  int64_t stairs_up = 0;
  int64_t stairs_down = 0;
  // After the cycle, the decay grows by `lr_decay` or `momentum_decay` in this many steps. 0: none.
  int64_t decay_steps = 0;
  double lr_decay = 0;
  bool cycle_momentum = false;  // Whether beta1 falls as the learning rate rises.
  double min_momentum = 0.8;
  double max_momentum = 0.9;
  double momentum_decay = 0;
};

// LRRangeTest adds `growth` * ScheduleConfig::min_lr to the learning rate every `interval` steps.
struct RangeTestConfig {
  int64_t interval = 2000;
  double growth = 1;
  bool staircase = false;
};

struct ScheduleConfig {
  enum class Kind {
    kConstant,
    // DeepSpeed's.
    kWarmup,
    kWarmupDecay,
    kWarmupCosine,
    kOneCycle,
    kRangeTest,
    // A linear warm-up, and a fall over the last `decay_steps`. No step is at a rate of 0.
    kLinear,
    kCosine,
  };

  Kind kind = Kind::kConstant;
  double max_lr = 0;  // The peak, after warm-up. kConstant has no other.
  double min_lr = 0;  // Where warm-up starts.
  double final_lr = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  int64_t decay_steps = 0;
  bool log_warmup = true;
  // Set if the config has no optimizer, and its scheduler (if any) names no learning rate. The
  // values here, and StepDecision::lr, are then factors (`max_lr` is 1) on the learning rate that
  // each group of the user's own optimizer began with. Otherwise they replace it.
  bool relative = false;
  CycleConfig cycle;
  RangeTestConfig range_test;
};

// Outside fp16 the scale is a static 1.
struct LossScaleConfig {
  bool dynamic = false;
  double initial = 1;
  double minimum = 1;
  int64_t window = 1000;
  int hysteresis = 2;
  bool consecutive_hysteresis = false;
};

// A step is `micro_batches` micro-batches of `rows` rows, however many workers share them.
struct BatchShape {
  int64_t rows = 1;
  int64_t micro_batches = 1;
};

struct ZeroConfig {
  int stage = 0;
  bool offload_optimizer = false;
  bool offload_param = false;
  // The folders that those two go to. Empty: host memory.
  std::string optimizer_path;
  std::string param_path;
  bool prefetch = true;  // False if stage3_prefetch_bucket_size is 0.
  // At stage 3, a parameter of at most this many elements stays unsharded on every rank.
  int64_t persistence_threshold = 100000;
  int shard_size = 0;  // See core/mesh.h. It divides the number of ranks.
};

struct Fp8Config {
  bool enabled = false;
  int history = 16;
  bool use_latest = false;  // Scale by the latest maximum, not by the history's largest.
};

struct LoraConfig {
  int64_t rank = 0;  // 0: no adapters, and every weight is trained.
  double alpha = 0;  // An adapter's output is multiplied by alpha / rank.
  double dropout = 0;
  // As in PEFT: "q_proj", "attn.c_proj", "all-linear". Empty: its default for the architecture.
  std::vector<std::string> target_modules;
  std::vector<std::string> modules_to_save;  // Trained in full. Each is the end of a module's name.
};

struct TensorBoardConfig {
  bool enabled = false;
  std::string output_path;  // Empty if the config names none.
  std::string job_name = "DeepSpeedJobName";
};

inline constexpr uint64_t kDefaultSeed = 42;

struct TrainConfig {
  BatchShape batch;
  Precision precision = Precision::kFp32;
  LossScaleConfig loss_scale;
  // Whether a non-finite gradient skips the step. Only bf16 can switch it off.
  bool check_overflow = true;
  // With a static scale, this many skipped steps in a row fail the job.
  int64_t max_consecutive_skips = 50;
  double gradient_clipping = 0;  // 0: none. A config without the key gets 1.
  std::optional<OptimizerConfig> optimizer;
  ScheduleConfig schedule;
  ZeroConfig zero;
  Fp8Config fp8;
  LoraConfig lora;
  bool quantize = false;  // Frozen linear layers are held in NF4.
  TensorBoardConfig tensorboard;
  bool has_trackers = false;                   // Weights & Biases or MLflow.
  std::optional<int64_t> worker_memory_bytes;  // To plan for, instead of the machine's.
  bool recompute = false;
  bool cpu_checkpointing = false;
  bool reproducible = false;
  std::optional<uint64_t> seed;  // Always set if `reproducible`.
  // One line for the user on each thing that was accepted but has no effect here.
  std::vector<std::string> warnings;
};

// Parses DeepSpeed JSON for a job of `workers` workers. An InvalidArgument error names the key.
absl::StatusOr<TrainConfig> ParseConfig(std::string_view json, int workers);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_CONFIG_H_
