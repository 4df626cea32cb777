#include "core/config_keys.h"

#include <array>

#include "core/flat_json.h"

namespace zerod {
namespace {

using Fate = ConfigKey::Fate;
using Type = ConfigKey::Type;

constexpr ConfigKey Flag(std::string_view path) { return {.path = path}; }
constexpr ConfigKey Whole(std::string_view path, double min, double max) {
  return {.path = path, .type = Type::kWhole, .min = min, .max = max};
}
constexpr ConfigKey Number(std::string_view path, double min, double max) {
  return {.path = path, .type = Type::kNumber, .min = min, .max = max};
}
constexpr ConfigKey Choice(std::string_view path, std::string_view choices) {
  return {.path = path, .type = Type::kChoice, .choices = choices};
}
constexpr ConfigKey Text(std::string_view path) { return {.path = path, .type = Type::kText}; }
constexpr ConfigKey NoEffect(std::string_view path) {
  return {.path = path, .fate = Fate::kNoEffect};
}
constexpr ConfigKey Refused(std::string_view path, std::string_view reason,
                            std::string_view off = "") {
  return {.path = path, .fate = Fate::kRefused, .reason = reason, .off = off};
}

constexpr double kMaxSteps = 1e15;
constexpr double kMaxFloat = 1e38;  // The kernels take these values as fp32.
constexpr double kMaxUint64 = 0x1p64;

constexpr std::string_view kNoQuantizing = "zerod does not quantize weights or gradients";
constexpr std::string_view kFp32State = "master weights and optimizer state are always fp32";
constexpr std::string_view kDataParallel = "zerod's only parallelism is over the data";
constexpr std::string_view kPlainData = "zerod takes the data's rows whole, each once an epoch";
constexpr std::string_view kUsePrecision = "the precision is set by fp16.enabled or bf16.enabled";

constexpr auto kKeys = std::to_array<ConfigKey>({
    Whole("train_batch_size", 1, kMaxBatchRows),
    Whole("train_micro_batch_size_per_gpu", 1, kMaxBatchRows),
    Whole("gradient_accumulation_steps", 1, kMaxBatchRows),
    Number("gradient_clipping", 0, kMaxFloat),
    Choice("optimizer.type", "AdamW, Adam, SGD"),
    Number("optimizer.params.lr", 0, kMaxFloat),
    Number("optimizer.params.weight_decay", 0, kMaxFloat),
    {.path = "optimizer.params.betas", .type = Type::kBetas},
    Number("optimizer.params.eps", 0, kMaxFloat),
    Flag("optimizer.params.bias_correction"),
    Flag("optimizer.params.adam_w_mode"),
    Flag("optimizer.params.torch_adam"),
    Number("optimizer.params.momentum", 0, 1),
    Number("optimizer.params.dampening", 0, 1),
    Flag("optimizer.params.nesterov"),
    Choice("scheduler.type", "WarmupLR, WarmupDecayLR, WarmupCosineLR"),
    Number("scheduler.params.warmup_min_lr", 0, kMaxFloat),
    Number("scheduler.params.warmup_max_lr", 0, kMaxFloat),
    Whole("scheduler.params.warmup_num_steps", 1, kMaxSteps),
    Choice("scheduler.params.warmup_type", "log, linear"),
    Whole("scheduler.params.total_num_steps", 1, kMaxSteps),
    Number("scheduler.params.warmup_min_ratio", 0, 1),
    Number("scheduler.params.cos_min_ratio", 0, 1),
    Flag("fp16.enabled"),
    Number("fp16.loss_scale", 0, kMaxFloat),
    Whole("fp16.initial_scale_power", 0, 126),
    Whole("fp16.loss_scale_window", 0, kMaxSteps),
    Whole("fp16.hysteresis", 0, 1e9),
    Flag("fp16.consecutive_hysteresis"),
    Number("fp16.min_loss_scale", 0, kMaxFloat),
    Flag("bf16.enabled"),
    Flag("bf16.check_grad_overflow"),
    Flag("fp8.enabled"),
    Whole("fp8.amax_history_len", 1, 65536),
    Choice("fp8.amax_compute_algo", "max, most_recent"),
    Whole("zero_optimization.stage", 0, 3),
    Choice("zero_optimization.offload_optimizer.device", "none, cpu"),
    Choice("zero_optimization.offload_param.device", "none, cpu"),
    Whole("zero_optimization.stage3_prefetch_bucket_size", 0, kMaxUint64),
    Whole("zero_optimization.stage3_param_persistence_threshold", 0, kMaxUint64),
    Flag("activation_checkpointing.cpu_checkpointing"),
    Flag("tensorboard.enabled"),
    Text("tensorboard.output_path"),
    Text("tensorboard.job_name"),
    Whole("zerod.seed", 0, kMaxUint64),
    Flag("zerod.reproducible"),
    Flag("zerod.recompute"),
    Number("zerod.worker_memory_gib", 1e-3, 1e6),
    Whole("zerod.lora.rank", 0, 65536),
    Number("zerod.lora.alpha", 1e-6, 1e9),
    Number("zerod.lora.dropout", 0, 0.99),
    {.path = "zerod.lora.target_modules", .type = Type::kNames},
    Whole("zerod.max_consecutive_skips", 1, kMaxSteps),

    NoEffect("steps_per_print"),
    NoEffect("wall_clock_breakdown"),
    NoEffect("memory_breakdown"),
    NoEffect("dump_state"),
    NoEffect("log_level"),
    NoEffect("vocabulary_size"),
    NoEffect("prescale_gradients"),
    NoEffect("gradient_predivide_factor"),
    NoEffect("sparse_gradients"),
    NoEffect("disable_allgather"),
    NoEffect("graph_harvesting"),
    NoEffect("communication_data_type"),
    NoEffect("seq_parallel_communication_data_type"),
    NoEffect("use_data_before_expert_parallelism"),
    NoEffect("zero_allow_untested_optimizer"),
    NoEffect("zero_force_ds_cpu_optimizer"),
    NoEffect("data_types.grad_accum_dtype"),
    NoEffect("data_types.buffer_dtype"),
    NoEffect("fp16.auto_cast"),
    NoEffect("bf16.immediate_grad_update"),
    NoEffect("optimizer.legacy_fusion"),
    NoEffect("optimizer.params.foreach"),
    NoEffect("optimizer.params.fused"),
    NoEffect("optimizer.params.set_grad_none"),
    NoEffect("optimizer.params.fp32_optimizer_states"),
    NoEffect("activation_checkpointing.partition_activations"),
    NoEffect("activation_checkpointing.contiguous_memory_optimization"),
    NoEffect("activation_checkpointing.number_checkpoints"),
    NoEffect("activation_checkpointing.synchronize_checkpoint_boundary"),
    NoEffect("activation_checkpointing.profile"),
    NoEffect("zero_optimization.contiguous_gradients"),
    NoEffect("zero_optimization.reduce_scatter"),
    NoEffect("zero_optimization.reduce_bucket_size"),
    NoEffect("zero_optimization.use_multi_rank_bucket_allreduce"),
    NoEffect("zero_optimization.allgather_partitions"),
    NoEffect("zero_optimization.allgather_bucket_size"),
    NoEffect("zero_optimization.overlap_comm"),
    NoEffect("zero_optimization.load_from_fp32_weights"),
    NoEffect("zero_optimization.elastic_checkpoint"),
    NoEffect("zero_optimization.sub_group_size"),
    NoEffect("zero_optimization.cpu_offload_use_pin_memory"),
    NoEffect("zero_optimization.stage3_model_persistence_threshold"),
    NoEffect("zero_optimization.stage3_max_live_parameters"),
    NoEffect("zero_optimization.stage3_max_reuse_distance"),
    NoEffect("zero_optimization.stage3_gather_16bit_weights_on_model_save"),
    NoEffect("zero_optimization.stage3_gather_fp16_weights_on_model_save"),
    NoEffect("zero_optimization.stage3_module_granularity_threshold"),
    NoEffect("zero_optimization.stage3_use_all_reduce_for_fetch_params"),
    NoEffect("zero_optimization.stage3_allgather_sequential"),
    NoEffect("zero_optimization.ignore_unused_parameters"),
    NoEffect("zero_optimization.legacy_stage1"),
    NoEffect("zero_optimization.round_robin_gradients"),
    NoEffect("zero_optimization.zero_hpz_partition_size"),
    NoEffect("zero_optimization.mics_shard_size"),
    NoEffect("zero_optimization.mics_hierarchical_params_gather"),
    NoEffect("zero_optimization.memory_efficient_linear"),
    NoEffect("zero_optimization.pipeline_loading_checkpoint"),
    NoEffect("zero_optimization.override_module_apply"),
    NoEffect("zero_optimization.log_trace_cache_warnings"),
    NoEffect("zero_optimization.enable_sanity_checks"),
    NoEffect("zero_optimization.save_muon_momentum_buffer_in_memory"),
    NoEffect("zero_optimization.leaf_module.*"),
    NoEffect("zero_optimization.offload_optimizer.nvme_path"),
    NoEffect("zero_optimization.offload_optimizer.buffer_count"),
    NoEffect("zero_optimization.offload_optimizer.pin_memory"),
    NoEffect("zero_optimization.offload_optimizer.pipeline_read"),
    NoEffect("zero_optimization.offload_optimizer.pipeline_write"),
    NoEffect("zero_optimization.offload_optimizer.fast_init"),
    NoEffect("zero_optimization.offload_optimizer.ratio"),
    NoEffect("zero_optimization.offload_optimizer.super_offload"),
    NoEffect("zero_optimization.offload_optimizer.cpuadam_cores_perc"),
    NoEffect("zero_optimization.offload_param.nvme_path"),
    NoEffect("zero_optimization.offload_param.buffer_count"),
    NoEffect("zero_optimization.offload_param.buffer_size"),
    NoEffect("zero_optimization.offload_param.max_in_cpu"),
    NoEffect("zero_optimization.offload_param.pin_memory"),
    NoEffect("aio.*"),
    NoEffect("autotuning.*"),
    NoEffect("checkpoint.*"),
    NoEffect("comet.*"),
    NoEffect("comms_logger.*"),
    NoEffect("compile.*"),
    NoEffect("csv_monitor.*"),
    NoEffect("datastates.*"),
    NoEffect("eigenvalue.*"),
    NoEffect("flops_profiler.*"),
    NoEffect("hybrid_engine.*"),
    NoEffect("nebula.*"),
    NoEffect("timers.*"),
    NoEffect("wandb.*"),
    NoEffect("amp.*"),
    NoEffect("curriculum_learning.*"),
    NoEffect("data_efficiency.*"),
    NoEffect("elasticity.*"),
    NoEffect("progressive_layer_drop.*"),
    NoEffect("tensor_parallel.*"),
    NoEffect("torch_autocast.*"),

    Refused("amp.enabled", kUsePrecision, "false"),
    Refused("torch_autocast.enabled", kUsePrecision, "false"),
    Refused("data_types.param_dtype", kUsePrecision),
    Refused("fp16.fp16_master_weights_and_grads", kFp32State, "false"),
    Refused("bf16.bf16_master_weights_and_grads", kFp32State, "false"),
    Refused("bf16.bf16_optimizer_states", kFp32State, "false"),
    Refused("optimizer.params.amsgrad", "zerod has no AMSGrad", "false"),
    Refused("optimizer.params.maximize", "zerod only minimizes", "false"),
    Refused("optimizer.params.max_grad_norm", "clipping is set by gradient_clipping"),
    Refused("scheduler.params.last_batch_iteration", "a schedule starts at its first step", "-1"),
    Refused("gradient_allreduce_op", "gradients are averaged over the batch", "\"mean\""),
    Refused("managed_gradient_accumulation", "zerod counts a step's micro-batches", "true"),
    Refused("elasticity.enabled", "a job keeps its batch size on any number of workers", "false"),
    Refused("dataloader_drop_last", kPlainData, "false"),
    Refused("curriculum_learning.enabled", kPlainData, "false"),
    Refused("data_efficiency.enabled", kPlainData, "false"),
    Refused("progressive_layer_drop.enabled", "zerod runs every layer at every step", "false"),
    Refused("sparse_attention.*", "zerod's attention is dense"),
    Refused("compression_training.*", "zerod does not prune or quantize a model"),
    Refused("quantize_training.*", kNoQuantizing),
    Refused("weight_quantization.*", kNoQuantizing),
    Refused("zero_optimization.zero_quantized_weights", kNoQuantizing, "false"),
    Refused("zero_optimization.zero_quantized_nontrainable_weights", kNoQuantizing, "false"),
    Refused("zero_optimization.zero_quantized_gradients", kNoQuantizing, "false"),
    Refused("zero_optimization.zeropp_loco_param.*", kNoQuantizing),
    Refused("zero_optimization.zenflow.*", "zerod updates every weight at every step"),
    Refused("tensor_parallel.autotp_size", kDataParallel, "0"),
    Refused("tensor_parallel.tp.tp_size", kDataParallel, "1"),
    Refused("sequence_parallel_size", kDataParallel, "1"),
    Refused("expert_parallel.*", kDataParallel),
    Refused("pipeline.*", kDataParallel),
});

}  // namespace

std::span<const ConfigKey> ConfigKeys() { return kKeys; }

const ConfigKey* FindKey(std::string_view path) {
  const ConfigKey* wildcard = nullptr;
  for (const ConfigKey& key : kKeys) {
    if (key.path == path) return &key;
    if (key.path.ends_with(".*") && IsUnder(path, key.path.substr(0, key.path.size() - 2))) {
      wildcard = &key;
    }
  }
  return wildcard;
}

bool ShapesTheTraining(std::string_view path) {
  for (const std::string_view section :
       {"zero_optimization", "activation_checkpointing", "tensorboard"}) {
    if (IsUnder(path, section)) return false;
  }
  if (path == "zerod.recompute" || path == "zerod.worker_memory_gib") return false;
  const ConfigKey* key = FindKey(path);
  return key != nullptr && key->fate == Fate::kHonoured;
}

}  // namespace zerod
