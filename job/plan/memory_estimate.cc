// `bench/run memory` compares these terms with measured peaks. Sizes are doubles, so that an absurd
// model gets an absurd figure and not an overflow.

#include "job/plan/memory_estimate.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "core/chunk_sizes.h"
#include "models/spec/lora_layout.h"

namespace zerod {
namespace {

constexpr double kFp32 = 4;
constexpr double kRankHeapBytes = 55 << 20;  // With the matrix library's scratch space.

double Real(int64_t n) { return static_cast<double>(n); }
int64_t Bytes(double n) { return static_cast<int64_t>(std::min(n, 0x1p59)); }
double ElementBytes(Precision precision) { return precision == Precision::kFp32 ? kFp32 : 2; }

double Moments(const OptimizerConfig& optimizer) {
  using enum OptimizerConfig::Kind;
  if (optimizer.kind == kSgd) return optimizer.momentum > 0 ? 1 : 0;
  return optimizer.kind == kLion || optimizer.kind == kAdagrad ? 1 : 2;
}

// Buckets, as ShardedModel forms them.

enum class Unit {
  kRoot,  // In use from the start of the forward pass to the end of the backward.
  kBlock,
  kTable,       // An untied embedding or output layer.
  kPersistent,  // At stage 3, all parameters under the threshold.
};

// Buckets that are alike take turns with the same pooled buffers.
struct Likeness {
  Unit unit;
  bool trained;
  bool sharded;

  auto operator<=>(const Likeness&) const = default;
};

// The elements of each bucket, by the name of its unit.
using Buckets = std::map<Likeness, std::map<std::string, double>>;

std::pair<Unit, std::string> UnitOf(const ModelSpec& model, const std::string& name) {
  const size_t number = name.find_first_of("0123456789");
  if (number != std::string::npos) return {Unit::kBlock, name.substr(0, name.find('.', number))};
  for (const std::string_view table : {".wte.weight", ".embed_tokens.weight", "lm_head.weight"}) {
    if (!model.tied_head && name.ends_with(table)) return {Unit::kTable, name};
  }
  return {Unit::kRoot, ""};
}

Buckets ListBuckets(const ModelSpec& model, const TrainConfig& config,
                    const std::vector<LoraLayer>& adapters) {
  Buckets buckets;
  const auto add = [&](const ParameterSpec& parameter, bool trained) {
    const bool stage3 = config.zero.stage == 3;
    const bool sharded = stage3 && parameter.numel() > config.zero.persistence_threshold;
    auto [unit, name] = UnitOf(model, parameter.name);
    if (stage3 && !sharded) std::tie(unit, name) = std::pair(Unit::kPersistent, "");
    buckets[{unit, trained, sharded}][name] += Real(parameter.numel());
  };
  for (const ParameterSpec& parameter : ListParameters(model)) add(parameter, adapters.empty());
  for (const LoraLayer& layer : adapters) {
    add(layer.a, true);
    add(layer.b, true);
  }
  return buckets;
}

// Adds what `Bucket`, `GradientReducer` and the optimizer hold for buckets of `all` elements, of
// which the largest has `largest`.
void AddBuckets(const Likeness& like, double all, double largest, const TrainConfig& config,
                double workers, bool on_gpu, WorkerMemory& memory) {
  const ZeroConfig& zero = config.zero;
  const double element = ElementBytes(config.precision);
  const bool is_block = like.unit == Unit::kBlock;
  const auto add = [&memory](int64_t& term, double bytes, bool offloaded = false) {
    term = Bytes(Real(term) + bytes);
    if (offloaded) memory.offloaded = Bytes(Real(memory.offloaded) + bytes);
  };

  const bool weights_offloaded = like.sharded && zero.offload_param;
  // A trained shard that stays beside the optimizer is the master itself.
  const bool is_master =
      like.sharded && like.trained && !zero.offload_param && !zero.offload_optimizer;
  const double held = is_master ? kFp32 : element;
  add(memory.weights, all * held / (like.sharded ? workers : 1), weights_offloaded);
  // The gathered weights of this unit, and of the next.
  if (like.sharded) add(memory.buffers, largest * element * (is_block && zero.prefetch ? 2 : 1));
  if (!like.trained) return;

  const double owned = zero.stage == 0 ? all : all / workers;
  const bool own_master = held != kFp32 || weights_offloaded != zero.offload_optimizer;
  add(memory.optimizer, owned * kFp32 * (Moments(*config.optimizer) + (own_master ? 1 : 0)),
      zero.offload_optimizer);

  // Gradients go to their owners after each micro-batch, or else are summed whole until the last.
  const bool each_round = config.reproducible || zero.stage >= 2;
  if (!each_round) add(memory.gradients, all * kFp32);
  if (each_round || zero.offload_optimizer) {
    add(memory.gradients, owned * kFp32, zero.offload_optimizer);
  }
  // The gradient being computed, the last one while it is sent, and what the others send.
  const double sent = each_round ? element : kFp32;
  add(memory.buffers, largest * element * (is_block && each_round ? 2 : 1));
  const double tile =
      is_block ? largest / workers : std::min(largest / workers, Real(kReductionTile));
  add(memory.buffers, tile * sent * (workers - 1));
  if (!on_gpu) return;
  // A tile of an offloaded sum, and new weights on their way to the other kind of memory.
  if (zero.offload_optimizer) add(memory.buffers, tile * kFp32);
  if (weights_offloaded != zero.offload_optimizer) {
    add(memory.buffers, largest / workers * element * (is_block ? 2 : 1), zero.offload_optimizer);
  }
}

// Activations: the bytes that autograd keeps of one token, in a row of `tokens`.

double AttentionBytes(const ModelSpec& model, double element, double tokens) {
  const double width = Real(model.heads * model.head_dim);
  const double kv_width = Real(model.kv_heads * model.head_dim);
  // The fused kernel keeps the queries, keys and values, and its output.
  if (model.attention_dropout == 0) return element * 2 * (width + kv_width);
  // The plain path works in fp32, and keeps the probabilities, their mask and their product too.
  return kFp32 * 3 * (width + Real(model.heads) * tokens) + element * width;
}

double BlockBytes(const ModelSpec& model, double element, double tokens) {
  const double hidden = Real(model.hidden);
  const double wide = Real(model.intermediate);
  const double attention = AttentionBytes(model, element, tokens);
  if (model.family == ModelSpec::Family::kGpt2) {
    // The inputs of two norms and of the activation, and two dropout masks.
    const double masks = model.residual_dropout > 0 ? 2 * hidden : 0;
    return attention + element * (2 * hidden + wide + masks);
  }
  // The inputs of two norms and of the heads' norms, and the MLP's halves.
  const double heads = model.qk_norm ? Real((model.heads + model.kv_heads) * model.head_dim) : 0;
  return attention + element * (2 * hidden + heads + 2 * wide);
}

// The inputs of a block's linear layers, which ApplyToRemade() holds for one block at a time.
double RemadeBytes(const ModelSpec& model, double element) {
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
                       const std::vector<LoraLayer>& adapters, double tokens) {
  const double element = ElementBytes(config.precision);
  const double layers = Real(model.layers);
  const double stream = element * Real(model.hidden);
  const double block =
      BlockBytes(model, element, tokens) + AdapterBytes(adapters, config.lora, element) / layers;
  const double kept = config.recompute ? layers * stream + block : layers * block;
  // Of the block whose backward is running.
  const double gradients = block + RemadeBytes(model, element);
  const double all_tokens = tokens * Real(config.batch.rows);
  const double logits = element * std::min(Real(kCpuLogitChunk), all_tokens * Real(model.vocab));
  return all_tokens * (kept + gradients) + logits;
}

}  // namespace

WorkerMemory EstimateMemory(const ModelSpec& model, const TrainConfig& config, int workers,
                            int64_t tokens, bool on_gpu) {
  const std::vector<LoraLayer> adapters = ListLoraLayers(model, config.lora).value();
  WorkerMemory memory{.program = kLibraryBytes + Bytes(kRankHeapBytes),
                      .activations = Bytes(ActivationBytes(model, config, adapters, Real(tokens)))};
  for (const auto& [like, sizes] : ListBuckets(model, config, adapters)) {
    double all = 0;
    double largest = 0;
    for (const auto& [unit, elements] : sizes) {
      all += elements;
      largest = std::max(largest, elements);
    }
    AddBuckets(like, all, largest, config, workers, on_gpu, memory);
  }
  // In a step of one round, each sum is made in the place of activations that backward has freed,
  // but about a third of that is in gaps too small for one.
  const ZeroConfig& zero = config.zero;
  if (zero.stage >= 2 && !zero.offload_optimizer && config.batch.micro_batches <= workers) {
    memory.gradients -= std::min(memory.gradients, memory.activations / 3 * 2);
  }
  return memory;
}

int64_t EstimateRowActivations(const ModelSpec& model, Precision precision, int64_t tokens) {
  return Bytes(BlockBytes(model, ElementBytes(precision), Real(tokens)) * Real(model.layers) *
               Real(tokens));
}

}  // namespace zerod
