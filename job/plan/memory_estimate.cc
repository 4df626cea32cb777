// `bench/run memory` compares these terms with measured peaks. Sizes are doubles, so that an absurd
// model gets an absurd figure and not an overflow.

#include "job/plan/memory_estimate.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "core/bucket_plan.h"
#include "core/chunk_sizes.h"
#include "core/shard_layout.h"
#include "models/spec/lora_layout.h"

namespace zerod {
namespace {

constexpr double kFp32 = 4;
constexpr double kRankHeapBytes = 55 << 20;  // With the matrix library's scratch space.
constexpr double kPythonBytes = 300 << 20;   // With PyTorch, transformers and PEFT imported.

double Real(int64_t n) { return static_cast<double>(n); }
int64_t Bytes(double n) { return static_cast<int64_t>(std::min(n, 0x1p59)); }
double ElementBytes(Precision precision) { return precision == Precision::kFp32 ? kFp32 : 2; }

// Of one element.
double MomentBytes(const OptimizerConfig& optimizer) {
  using enum OptimizerConfig::Kind;
  if (optimizer.kind == kSgd) return optimizer.momentum > 0 ? kFp32 : 0;
  if (optimizer.kind == kAdamW8bit) return 2 + kFp32 / kBlock;
  return optimizer.kind == kLion || optimizer.kind == kAdagrad || optimizer.kind == kMuon
             ? kFp32
             : 2 * kFp32;
}

// What it needs besides while it is at a parameter, for each of the elements.
double ScratchBytes(const OptimizerConfig& optimizer, double workers) {
  if (optimizer.kind == OptimizerConfig::Kind::kMuon) return 5 * 2;
  return optimizer.kind == OptimizerConfig::Kind::kLamb ? kFp32 / std::min(workers, 2.0) : 0;
}

// The root unit is in use from the start of the forward pass to the end of the backward. A table is
// an untied embedding or output layer.
enum class UnitKind { kRoot, kBlock, kTable };

// Buckets that are alike take turns with the same pooled buffers. Sizes are in elements.
struct AlikeBuckets {
  double all = 0;
  double largest = 0;
  double moment_bytes = 0;
  double scratch_bytes = 0;
};

std::map<std::pair<UnitKind, BucketKind>, AlikeBuckets> SizeBuckets(const ModelSpec& model,
                                                                    const TrainConfig& config,
                                                                    double workers) {
  std::set<std::string> linears;
  if (model.outline) {
    for (const ModelOutline::Linear& linear : model.outline->linears)
      linears.insert(linear.name + ".weight");
  }
  std::vector<BucketMember> members;
  std::vector<OptimizerConfig> optimizers;  // By member.
  const auto add = [&](const ParameterSpec& parameter, bool trained) {
    const bool in_block = parameter.unit != kRootUnit && parameter.unit < UnitOfBlock(model.layers);
    const bool is_linear = model.outline ? linears.contains(parameter.name) : in_block;
    members.push_back({.numel = parameter.numel(),
                       .units = {parameter.unit},
                       .trained = trained,
                       .is_matrix = parameter.shape.size() > 1,
                       .fits_16_bits = model.has_16_bit_weights,
                       .quantizable = is_linear && IsBaseLayer(parameter.name)});
    optimizers.push_back(ForParameter(config.optimizer.value_or(OptimizerConfig()), parameter.name,
                                      parameter.shape.size()));
  };
  const bool trains = config.optimizer.has_value();
  const std::vector<ParameterSpec> adapter = ListAdapterParameters(model, config.lora).value();
  std::set<std::string> in_adapter;
  for (const ParameterSpec& parameter : adapter) in_adapter.insert(parameter.name);
  for (const ParameterSpec& parameter : ListParameters(model)) {
    if (!in_adapter.contains(parameter.name)) add(parameter, trains && adapter.empty());
  }
  for (const ParameterSpec& parameter : adapter) add(parameter, trains);

  std::map<std::pair<UnitKind, BucketKind>, AlikeBuckets> sizes;
  for (const PlannedBucket& bucket : PlanBuckets(members, config)) {
    const int unit = bucket.kind.persistent ? kRootUnit : *bucket.units.begin();
    const UnitKind kind = unit == kRootUnit                  ? UnitKind::kRoot
                          : unit < UnitOfBlock(model.layers) ? UnitKind::kBlock
                                                             : UnitKind::kTable;
    double elements = 0;
    AlikeBuckets& alike = sizes[{kind, bucket.kind}];
    for (const size_t member : bucket.members) {
      const double numel = Real(members[member].numel);
      elements += numel;
      if (!bucket.kind.trained) continue;
      alike.moment_bytes += numel * MomentBytes(optimizers[member]);
      alike.scratch_bytes =
          std::max(alike.scratch_bytes, numel * ScratchBytes(optimizers[member], workers));
    }
    alike.all += elements;
    alike.largest = std::max(alike.largest, elements);
  }
  return sizes;
}

// In a step of one micro-step, each sum is made only when backward has come to it.
bool HasTransientSums(const TrainConfig& config, double workers) {
  return config.zero.stage >= 2 && !config.zero.offload_optimizer &&
         Real(config.batch.micro_batches) <= workers;
}

// Adds what `Bucket`, `GradientReducer` and the optimizer hold for them.
void AddBuckets(const BucketKind& kind, bool is_block, AlikeBuckets sizes,
                const TrainConfig& config, double workers, bool on_gpu, WorkerMemory& memory) {
  const double all = sizes.all;
  const double largest = sizes.largest;
  const ZeroConfig& zero = config.zero;
  const double element = kind.narrow ? 2 : ElementBytes(config.precision);
  const auto add = [&memory](int64_t& term, double bytes, bool offloaded = false) {
    term = Bytes(Real(term) + bytes);
    if (offloaded) memory.offloaded = Bytes(Real(memory.offloaded) + bytes);
  };
  const bool state_on_disk = !zero.optimizer_path.empty();
  const auto add_state = [&](int64_t& term, double bytes) {
    add(state_on_disk ? memory.optimizer_file : term, bytes,
        zero.offload_optimizer && !state_on_disk);
  };

  const double stored = kind.quantized ? Real(Nf4Bytes(kBlock)) / kBlock : element;
  const double shares = kind.in_group ? zero.shard_size : kind.sharded ? workers : 1;
  add(kind.on_disk ? memory.weights_file : memory.weights,
      all * (kind.weights_are_master ? kFp32 : stored) / shares, kind.offloaded && !kind.on_disk);
  // The gathered weights of this unit, and of the next.
  const bool prefetched = is_block && zero.prefetch && (on_gpu || !kind.on_disk);
  if (kind.sharded) add(memory.buffers, largest * stored * (prefetched ? 2 : 1));
  if (kind.quantized) add(memory.buffers, largest * element);
  if (!kind.trained) return;

  const double owners = zero.stage == 0 ? 1 : workers;
  const double owned = all / owners;
  add_state(memory.optimizer,
            sizes.moment_bytes / owners + (kind.weights_are_master ? 0 : owned * kFp32));

  const bool each_micro_step = ReducesEachMicroStep(config);
  if (HasTransientSums(config, workers) && workers == 1) {
    return add(memory.gradients, all * (sizes.scratch_bytes > 0 ? kFp32 : element));
  }
  if (ReducesInGroups(config)) add(memory.gradients, all * kFp32 / zero.shard_size);
  if (!each_micro_step) add(memory.gradients, all * kFp32);
  if (each_micro_step || zero.offload_optimizer) add_state(memory.gradients, owned * kFp32);
  // The gradient being computed, the last one while it is sent, and what the others send.
  const double sent = each_micro_step ? element : kFp32;
  add(memory.buffers, largest * element * (is_block && each_micro_step ? 2 : 1));
  const double tile =
      is_block ? largest / workers : std::min(largest / workers, Real(kReductionTile));
  add(memory.buffers, tile * sent * (workers - 1));
  // A tile of an offloaded sum, and new weights on their way to the other kind of memory.
  if (state_on_disk || (on_gpu && zero.offload_optimizer)) add(memory.buffers, tile * kFp32);
  if (on_gpu && kind.offloaded != zero.offload_optimizer) {
    add(memory.buffers, largest / workers * element * (is_block ? 2 : 1), zero.offload_optimizer);
  }
}

// Activations: the bytes that autograd keeps of one token.

double BlockBytes(const ModelSpec& model, double element, bool on_gpu) {
  if (model.outline) return element * Real(model.outline->kept_elements);
  // Attention's queries, keys, values and output, and two dropout masks.
  int64_t kept = 2 * (model.heads + model.kv_heads) * model.head_dim +
                 (model.residual_dropout > 0 ? 2 * model.hidden : 0);
  if (on_gpu) kept += 2 * model.hidden;  // The norms' outputs.
  // The inputs of the norms and of the activation.
  for (const BlockLayer& layer : ListBlockLayers(model)) {
    if (layer.role == LayerRole::kQueryNorm) {
      kept += model.heads * layer.out;
    } else if (layer.role == LayerRole::kKeyNorm) {
      kept += model.kv_heads * layer.out;
    } else if (layer.is_norm() || layer.role == LayerRole::kGate || layer.role == LayerRole::kUp) {
      kept += layer.out;
    }
  }
  return element * Real(kept);
}

// The inputs of a block's linear layers, which backward makes again for one block at a time.
double RecomputedBytes(const ModelSpec& model, double element) {
  return element * Real(2 * model.hidden + model.intermediate);
}

// With dropout, an adapter keeps an input of its own, and the mask.
double AdapterBytes(const std::vector<LoraLayer>& adapters, const LoraConfig& lora,
                    double element) {
  double elements = 0;
  for (const LoraLayer& layer : adapters) {
    elements += Real(lora.rank) + Real(layer.a.shape[1]) * (lora.dropout > 0 ? 2 : 0);
  }
  return element * elements;
}

double ActivationBytes(const ModelSpec& model, const TrainConfig& config,
                       const std::vector<LoraLayer>& adapters, double tokens, bool on_gpu) {
  const double element = ElementBytes(config.precision);
  const double layers = Real(model.layers);
  const double stream = element * Real(model.hidden);
  const double block =
      BlockBytes(model, element, on_gpu) + AdapterBytes(adapters, config.lora, element) / layers;
  const double kept = !config.optimizer  ? 0
                      : config.recompute ? layers * stream + block
                                         : layers * block;
  // Of the block whose backward is running.
  const double gradients = block + RecomputedBytes(model, element);
  const double all_tokens = tokens * Real(config.batch.rows);
  const double all_logits = all_tokens * Real(model.vocab);
  // transformers makes them all, and the loss has two copies in fp32.
  const double logits = model.outline ? (element + 2 * kFp32) * all_logits
                                      : element * std::min(Real(kCpuLogitChunk), all_logits);
  return all_tokens * (kept + gradients) + logits;
}

}  // namespace

WorkerMemory EstimateMemory(const ModelSpec& model, const TrainConfig& config, int workers,
                            int64_t tokens, bool on_gpu) {
  const std::vector<LoraLayer> adapters = ListLoraLayers(model, config.lora).value();
  WorkerMemory memory{
      .program = kLibraryBytes + Bytes(kRankHeapBytes + (model.outline ? kPythonBytes : 0)),
      .activations = Bytes(ActivationBytes(model, config, adapters, Real(tokens), on_gpu))};
  double elements = 0;
  double scratch = 0;
  for (const auto& [key, sizes] : SizeBuckets(model, config, workers)) {
    AddBuckets(key.second, key.first == UnitKind::kBlock, sizes, config, workers, on_gpu, memory);
    elements += sizes.all;
    scratch = std::max(scratch, sizes.scratch_bytes);
  }
  memory.buffers += Bytes(scratch);
  if (memory.disk() > 0) {
    const int64_t pool = Bytes(kFp32 * kDiskBuffers * Real(DiskTile(Bytes(elements / workers))));
    memory.buffers += pool;
    memory.offloaded += pool;
  }
  // They take the place of activations, but about a third of that is in gaps too small for one.
  if (HasTransientSums(config, workers)) {
    memory.gradients -= std::min(memory.gradients, memory.activations / 3 * 2);
  }
  return memory;
}

int64_t EstimateCheckpoint(const ModelSpec& model, const TrainConfig& config, bool with_frozen) {
  // Moments of 8 bits are saved in 16, and a quantized weight in 32.
  const bool doubles =
      config.optimizer && config.optimizer->kind == OptimizerConfig::Kind::kAdamW8bit;
  double bytes = 0;
  for (const auto& [key, sizes] : SizeBuckets(model, config, /*workers=*/1)) {
    const BucketKind& kind = key.second;
    const double value = kind.trained || kind.quantized ? kFp32
                         : kind.narrow                  ? 2
                                                        : ElementBytes(config.precision);
    if (kind.trained || with_frozen)
      bytes += sizes.all * value + sizes.moment_bytes * (doubles ? 2 : 1);
  }
  return Bytes(bytes);
}

int64_t EstimateRowActivations(const ModelSpec& model, Precision precision, int64_t tokens,
                               bool on_gpu) {
  return Bytes(BlockBytes(model, ElementBytes(precision), on_gpu) * Real(model.layers) *
               Real(tokens));
}

}  // namespace zerod
