#include "core/config/config_keys.h"

#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/config/flat_json.h"

namespace zerod {
namespace {

using Fate = ConfigKey::Fate;
using Type = ConfigKey::Type;

ConfigKey Of(Type type) { return {.type = type}; }
ConfigKey Flag() { return Of(Type::kBool); }
ConfigKey Whole(double min, double max) { return {.type = Type::kWhole, .min = min, .max = max}; }
ConfigKey Number(double min, double max) { return {.type = Type::kNumber, .min = min, .max = max}; }
ConfigKey Choice(std::string_view choices) { return {.type = Type::kChoice, .choices = choices}; }

ConfigKey Steps(double min) { return Whole(min, 1e15); }
ConfigKey Size() { return Whole(0, 0x1p64); }
ConfigKey Real() { return Number(0, 1e38); }  // The kernels take these values as fp32.

// `names` are separated by spaces, and lie in the section that In() last named.
class Table {
 public:
  void In(std::string_view section) { section_ = section; }

  void Honoured(std::string_view names, ConfigKey values, std::string_view fallback,
                std::string_view meaning) {
    values.fallback = fallback;
    values.note = meaning;
    Add(names, values);
  }
  void NoEffect(std::string_view names, std::string_view why, std::string_view off = "") {
    Add(names, {.fate = Fate::kNoEffect, .note = why, .off = off});
  }
  void Refused(std::string_view names, std::string_view why, std::string_view off = "") {
    Add(names, {.fate = Fate::kRefused, .note = why, .off = off});
  }

  std::vector<ConfigKey> Finish() && { return std::move(keys_); }

 private:
  void Add(std::string_view names, const ConfigKey& key) {
    for (const std::string_view name : absl::StrSplit(names, ' ')) {
      keys_.emplace_back(key).path = absl::StrCat(section_, section_.empty() ? "" : ".", name);
    }
  }

  std::string_view section_;
  std::vector<ConfigKey> keys_;
};

void AddTrainingKeys(Table& t) {
  t.In("");
  t.Honoured("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps",
             Whole(1, kMaxBatchRows), "", "See [Batches](#batches).");
  t.Honoured("gradient_clipping", Real(), "1",
             "Gradients are multiplied by min(1, this / (norm + 1e-6)). 0 is off.");
  t.Honoured("sequence_parallel_size tensor_parallel.autotp_size tensor_parallel.tp.tp_size",
             Whole(0, 65536), "",
             "This many workers count as one in the batch keys. No layer is split.");
  t.Honoured("optimizer.type", Choice("AdamW, Adam, AdamW8bit, Muon, Lamb, SGD, Lion, Adagrad"), "",
             "See [Optimizers](#optimizers).");
  t.In("optimizer.params");
  t.Honoured("lr", Real(), "1e-3", "1e-2 for Adagrad, and 0.02 for Muon");
  t.Honoured("weight_decay", Real(), "0", "0.01 for AdamW with `torch_adam`");
  t.Honoured("betas", Of(Type::kBetas), "[0.9, 0.999]",
             "Not for SGD or Adagrad; [0.9, 0.95] for Muon's AdamW");
  t.Honoured("eps", Real(), "1e-8", "Not for SGD or Lion; 1e-10 for Adagrad and Muon's AdamW");
  t.Honoured("bias_correction", Flag(), "true", "Adam, AdamW, AdamW8bit and Lamb");
  t.Honoured("adam_w_mode", Flag(), "true", "`Adam` is AdamW unless this is false.");
  t.Honoured("torch_adam", Flag(), "false", "Only changes the default weight decay.");
  t.Honoured("momentum", Number(0, 1), "0", "SGD; 0.95 for Muon");
  t.Honoured("dampening", Number(0, 1), "0", "SGD");
  t.Honoured("nesterov", Flag(), "false", "SGD");
  t.Honoured("lr_decay initial_accumulator_value", Real(), "0", "Adagrad");
  t.Honoured("muon_lr", Real(), "`lr`", "Muon, for the matrices");
  t.Honoured("adam_lr", Real(), "`lr`", "Muon, for the rest; 3e-4 if there is no `lr` either");
  t.Honoured("min_coeff", Real(), "0.01", "Lamb's least trust ratio");
  t.Honoured("max_coeff", Real(), "10", "Lamb's greatest trust ratio");

  t.In("scheduler");
  t.Honoured("type",
             Choice("WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest, linear, "
                    "cosine, constant, wsd"),
             "", "See [Schedules](#schedules).");
  t.In("scheduler.params");
  t.Honoured("warmup_num_steps", Steps(0), "1000",
             "Fewer than 2 are 2. For `linear`, `cosine`, `constant` and `wsd` it may be 0, which "
             "is their default.");
  t.Honoured("warmup_type", Choice("log, linear"), "`log`", "Or `linear`");
  t.Honoured("warmup_min_lr", Real(), "0", "`WarmupLR` and `WarmupDecayLR`");
  t.Honoured("warmup_max_lr", Real(), "`lr`", "`WarmupLR`; 1e-3 for `WarmupDecayLR`");
  t.Honoured("total_num_steps", Steps(1), "the run's steps",
             "Where a falling schedule ends. The library has no default.");
  t.Honoured("decay_num_steps", Steps(1), "a tenth of them", "`wsd`");
  t.Honoured("warmup_min_ratio", Number(0, 1), "0", "`WarmupCosineLR`");
  t.Honoured("cos_min_ratio", Number(0, 1), "1e-4", "`WarmupCosineLR`");
  t.Honoured("cycle_min_lr cycle_max_lr", Real(), "", "Required by `OneCycle`");
  t.Honoured("cycle_first_step_size", Steps(1), "2000", "`OneCycle`");
  t.Honoured("cycle_second_step_size", Steps(0), "the first's", "`OneCycle`");
  t.Honoured("cycle_first_stair_count decay_step_size", Steps(0), "0", "`OneCycle`");
  t.Honoured("cycle_second_stair_count", Steps(0), "the first's", "`OneCycle`");
  t.Honoured("decay_lr_rate decay_mom_rate", Real(), "0", "`OneCycle`");
  t.Honoured("cycle_momentum", Flag(), "true", "`OneCycle`, for an optimizer that has betas");
  t.Honoured("cycle_min_mom", Of(Type::kFraction), "0.8", "`OneCycle`");
  t.Honoured("cycle_max_mom", Of(Type::kFraction), "0.9", "`OneCycle`");
  t.Honoured("lr_range_test_min_lr", Real(), "1e-3", "`LRRangeTest`");
  t.Honoured("lr_range_test_step_size", Steps(1), "2000", "`LRRangeTest`");
  t.Honoured("lr_range_test_step_rate", Real(), "1", "`LRRangeTest`");
  t.Honoured("lr_range_test_staircase", Flag(), "false", "`LRRangeTest`");
}

void AddPrecisionAndMemoryKeys(Table& t) {
  constexpr std::string_view kScale = "See [Loss scaling](#loss-scaling-and-skipped-steps).";
  t.In("fp16");
  t.Honoured("enabled", Flag(), "false", "fp16 weights and activations, over fp32 master weights");
  t.Honoured("loss_scale", Real(), "0", "A static scale, or 0 for the dynamic one");
  t.Honoured("initial_scale_power", Whole(0, 126), "16", kScale);
  t.Honoured("loss_scale_window", Steps(0), "1000", kScale);
  t.Honoured("hysteresis", Whole(0, 1e9), "2", kScale);
  t.Honoured("consecutive_hysteresis", Flag(), "false", kScale);
  t.Honoured("min_loss_scale", Real(), "1", kScale);
  t.In("bf16");
  t.Honoured("enabled", Flag(), "false", "bf16 weights and activations, over fp32 master weights");
  t.Honoured("check_grad_overflow", Flag(), "true", kScale);
  t.In("fp8");
  t.Honoured("enabled", Flag(), "false",
             "FP8 linear layers in the built-in models' blocks. DeepSpeed has no such section.");
  t.Honoured("amax_history_len", Whole(1, 65536), "16", "How many steps' amax values are kept");
  t.Honoured("amax_compute_algo", Choice("max, most_recent"), "`max`",
             "Whether the largest of them or the `most_recent` sets the scale");
  t.In("zero_optimization");
  t.Honoured("stage", Whole(0, 3), "0",
             "1 shards the optimizer state, 2 also the gradients, 3 also the weights.");
  t.Honoured("offload_optimizer.device", Choice("none, cpu, nvme"), "`none`",
             "`cpu` or `nvme`, from stage 1. It moves the gradients' sums too.");
  t.Honoured("offload_param.device", Choice("none, cpu, nvme"), "`none`", "The same, at stage 3");
  t.Honoured("offload_optimizer.nvme_path offload_param.nvme_path", Of(Type::kText), "",
             "The folder for [disk offload](memory.md#disk-offload). With none, `nvme` is taken "
             "as `cpu`, with a warning.");
  t.Honoured("stage3_prefetch_bucket_size", Size(), "5e7",
             "0 is no prefetch. Any other size prefetches by whole units.");
  t.Honoured("stage3_param_persistence_threshold", Size(), "1e5",
             "A parameter of at most this many elements stays unsharded on every rank.");
  t.Honoured("mics_shard_size", Whole(-1, 0x1p31), "-1",
             "The ranks in a [shard group](engine.md#hybrid-sharding). Below 1, all of them.");
  t.In("activation_checkpointing");
  t.Honoured("cpu_checkpointing", Flag(), "false",
             "Recomputation keeps its saved inputs in host memory.");
}

void AddOwnKeys(Table& t) {
  constexpr std::string_view kEvents = "See [Monitoring](monitoring.md).";
  t.In("tensorboard");
  t.Honoured("enabled", Flag(), "false", kEvents);
  t.Honoured("output_path", Of(Type::kText), "", kEvents);
  t.Honoured("job_name", Of(Type::kText), "`DeepSpeedJobName`", kEvents);
  t.In("");
  t.Honoured("wandb.enabled mlflow.enabled", Flag(), "false", kEvents);
  t.Honoured(
      "wandb.project wandb.group wandb.team mlflow.tracking_uri mlflow.experiment_name "
      "mlflow.run_name",
      Of(Type::kText), "", kEvents);
  t.In("zerod");
  t.Honoured("seed", Size(), "42",
             "For row order, dropout and initial weights. In the library, the default holds only "
             "with `reproducible`.");
  t.Honoured("reproducible", Flag(), "false",
             "The weights do not depend on the stage, offload or the number of workers.");
  t.Honoured("recompute", Flag(), "false",
             "`zerod train` recomputes each block's activations in the backward pass.");
  t.Honoured("quantize", Choice("none, nf4"), "`none`",
             "`nf4` holds frozen linear layers in [4 bits](memory.md#qlora).");
  t.Honoured("max_consecutive_skips", Steps(1), "50", "This many overflows in a row fail the job.");
  t.Honoured("worker_memory_gib", Number(1e-3, 1e9), "a share of the machine's",
             "The memory that each worker may use. See [Planning](plan.md).");
  t.In("zerod.lora");
  t.Honoured("rank", Whole(0, 65536), "0", "Above 0, only [adapters](models.md) are trained.");
  t.Honoured("alpha", Number(1e-6, 1e9), "2 × `rank`",
             "An adapter's output is scaled by alpha / rank.");
  t.Honoured("dropout", Of(Type::kFraction), "0", "Dropout on the adapters' inputs");
  t.Honoured("target_modules", Of(Type::kNames), "PEFT's",
             "A list, or a string with commas. `all-linear` is each block's linear layers.");
  t.Honoured("modules_to_save", Of(Type::kNames), "",
             "Modules that are trained in full, given likewise");
}

void AddKeysWithNoEffect(Table& t) {
  t.In("");
  t.NoEffect(
      "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level "
      "vocabulary_size timers.* flops_profiler.* comms_logger.* comet.* csv_monitor.*",
      "zerod logs each step to metrics.jsonl, TensorBoard, Weights & Biases and MLflow");
  t.NoEffect(
      "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather "
      "communication_data_type seq_parallel_communication_data_type "
      "use_data_before_expert_parallelism data_types.grad_accum_dtype "
      "data_types.buffer_dtype bf16.immediate_grad_update",
      "zerod chooses how tensors are held and sent, and accumulates gradients in fp32");
  t.NoEffect("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.legacy_fusion",
             "they choose among DeepSpeed's optimizer implementations");
  t.NoEffect(
      "graph_harvesting compile.* autotuning.* hybrid_engine.* eigenvalue.* aio.* "
      "checkpoint.* nebula.* datastates.*",
      "these parts of DeepSpeed do not change what is trained");
  t.NoEffect(
      "amp.* torch_autocast.* curriculum_learning.* data_efficiency.* elasticity.* "
      "progressive_layer_drop.* quantize_training.*",
      "they set up features that are refused when switched on");
  t.NoEffect("tensor_parallel.* pipeline.* expert_parallel.*",
             "zerod's only parallelism is over the data");
  t.NoEffect("sparse_attention.*", "only a script reads it, and the built-in attention is dense",
             "null");
  t.NoEffect("disable_python_gc", "zerod leaves Python's garbage collector alone");
  t.NoEffect("deterministic_mode", "for the same bits in every run, use --reproducible", "false");
  t.NoEffect("data_types.keep_in_fp32_modules", "zerod chooses the precision of a model's buffers");
  t.NoEffect("fp16.auto_cast bf16.auto_cast", "floating inputs are always cast");
  t.NoEffect(
      "fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads "
      "bf16.bf16_optimizer_states",
      "master weights stay in fp32, and optimizer.type chooses the state", "false");
  for (const std::string_view section : {"bf16", "fp8"}) {
    t.In(section);
    t.NoEffect("loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale",
               "only fp16 scales the loss");
  }
  t.In("optimizer.params");
  t.NoEffect("foreach fused capturable differentiable set_grad_none fp32_optimizer_states",
             "the update is always fused, and optimizer.type chooses its state");
  t.NoEffect("ns_method", "Muon runs the standard Newton-Schulz iteration, which gram rearranges");
  t.In("activation_checkpointing");
  t.NoEffect(
      "partition_activations contiguous_memory_optimization number_checkpoints "
      "synchronize_checkpoint_boundary profile",
      "they tune DeepSpeed's recomputation; zerod's is switched on by --recompute");
  t.In("zero_optimization");
  t.NoEffect(
      "contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size "
      "use_multi_rank_bucket_allreduce allgather_partitions allgather_bucket_size "
      "round_robin_gradients sub_group_size legacy_stage1 "
      "stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential",
      "a unit's flat buffer is the bucket");
  t.NoEffect(
      "stage3_max_live_parameters stage3_max_reuse_distance "
      "stage3_model_persistence_threshold stage3_module_granularity_threshold leaf_module.* "
      "memory_efficient_linear",
      "a unit is gathered for its use, and released after it");
  t.NoEffect("zero_hpz_partition_size mics_hierarchical_params_gather zeropp_loco_param.*",
             "only mics_shard_size groups the ranks, and shards are sent as they are");
  t.NoEffect("zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients",
             "weights and gradients stay unquantized, but for a base under zerod.quantize",
             "false");
  t.NoEffect(
      "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
      "load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint",
      "the result is always an unsharded model");
  t.NoEffect(
      "ignore_unused_parameters override_module_apply log_trace_cache_warnings "
      "enable_sanity_checks save_muon_momentum_buffer_in_memory cpu_offload_use_pin_memory "
      "compute_grad_norm parameter_alignment retain_gpu_grad_partition_until_step reflow.*",
      "they are switches of DeepSpeed's own implementation");
  constexpr std::string_view kFullOffload = "zerod offloads all of it, through buffers of its own";
  t.In("zero_optimization.offload_optimizer");
  t.NoEffect(
      "pin_memory ratio super_offload cpuadam_cores_perc buffer_count "
      "pipeline_read pipeline_write fast_init",
      kFullOffload);
  t.In("zero_optimization.offload_param");
  t.NoEffect("pin_memory buffer_count buffer_size max_in_cpu", kFullOffload);
}

void AddRefusedKeys(Table& t) {
  constexpr std::string_view kUsePrecision = "the precision is set by fp16.enabled or bf16.enabled";
  t.In("");
  t.Refused("amp.enabled torch_autocast.enabled", kUsePrecision, "false");
  t.Refused("data_types.param_dtype", kUsePrecision);
  t.Refused("gradient_allreduce_op", "gradients are averaged over the batch", R"("mean")");
  t.Refused("managed_gradient_accumulation", "zerod counts a step's micro-batches", "true");
  t.Refused("elasticity.enabled", "a job keeps its batch size on any number of workers", "false");
  t.Refused("dataloader_drop_last curriculum_learning.enabled data_efficiency.enabled",
            "zerod trains on every row in full, once an epoch", "false");
  t.Refused("progressive_layer_drop.enabled", "zerod runs every layer at every step", "false");
  constexpr std::string_view kQuantized =
      "zerod does not prune, and quantizes only by fp8.enabled and zerod.quantize";
  t.Refused("compression_training.* weight_quantization.* quantization.* hifloat8.*", kQuantized);
  t.Refused("quantize_training.enabled", kQuantized, "false");
  t.Refused("zero_optimization.zenflow.*", "zerod updates every weight at every step");
  t.Refused("scheduler.params.last_batch_iteration", "a schedule starts at its first step", "-1");
  t.In("optimizer.params");
  t.Refused("amsgrad maximize eps_inside_sqrt per_head_muon",
            "zerod's optimizers have no such variant", "false");
  t.Refused("max_grad_norm", "clipping is set by gradient_clipping");
}

std::vector<ConfigKey> MakeTable() {
  Table table;
  AddTrainingKeys(table);
  AddPrecisionAndMemoryKeys(table);
  AddOwnKeys(table);
  AddKeysWithNoEffect(table);
  AddRefusedKeys(table);
  return std::move(table).Finish();
}

}  // namespace

std::string_view ConfigKey::stem() const { return absl::StripSuffix(path, ".*"); }

std::span<const ConfigKey> ConfigKeys() {
  static const absl::NoDestructor<std::vector<ConfigKey>> keys(MakeTable());
  return *keys;
}

const ConfigKey* FindKey(std::string_view path) {
  const ConfigKey* wildcard = nullptr;
  for (const ConfigKey& key : ConfigKeys()) {
    if (key.path == path) return &key;
    if (key.path != key.stem() && IsUnder(path, key.stem())) wildcard = &key;
  }
  return wildcard;
}

const ConfigKey* FirstKeyUnder(std::string_view section) {
  for (const ConfigKey& key : ConfigKeys()) {
    if (IsUnder(key.path, section)) return &key;
  }
  return nullptr;
}

bool ShapesTheTraining(std::string_view path) {
  for (const std::string_view section : {"zero_optimization", "activation_checkpointing",
                                         "tensorboard", "wandb", "mlflow", "tensor_parallel"}) {
    if (IsUnder(path, section)) return false;
  }
  for (const std::string_view key : {"sequence_parallel_size", "zerod.max_consecutive_skips",
                                     "zerod.recompute", "zerod.worker_memory_gib"}) {
    if (path == key) return false;
  }
  const ConfigKey* key = FindKey(path);
  return key != nullptr && key->fate == Fate::kHonoured;
}

}  // namespace zerod
