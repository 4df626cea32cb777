// The memory that one worker needs, from what the engine and the built-in models hold.

#ifndef ZEROD_JOB_PLAN_MEMORY_ESTIMATE_H_
#define ZEROD_JOB_PLAN_MEMORY_ESTIMATE_H_

#include <cstdint>

#include "core/config/config.h"
#include "models/spec/model_spec.h"

namespace zerod {

// The pages of LibTorch and the other libraries that a rank touches. A machine holds them once.
inline constexpr int64_t kLibraryBytes = int64_t{125} << 20;

// At the peak, in bytes.
struct WorkerMemory {
  int64_t program = 0;  // kLibraryBytes, and the heap of a rank with no model.
  int64_t weights = 0;  // Sharded at stage 3.
  // Their fp32 sums, less what they can take over from the activations. Sharded from stage 2.
  int64_t gradients = 0;
  // fp32 moments, and the master weights unless `weights` are those already. Sharded from stage 1.
  int64_t optimizer = 0;
  int64_t buffers = 0;      // The weights and gradients of the units in flight.
  int64_t activations = 0;  // Of one micro-batch, with the output layer's logits.

  int64_t offloaded = 0;  // How much of the above offload puts in host memory.
  // What is on disk, and so in none of the above.
  int64_t optimizer_file = 0;
  int64_t weights_file = 0;

  int64_t disk() const { return optimizer_file + weights_file; }
  int64_t total() const {
    return program + weights + gradients + optimizer + buffers + activations;
  }
};

// For rows of `tokens` tokens. The config's LoRA targets are the model's. With no optimizer, the
// model only runs forward.
WorkerMemory EstimateMemory(const ModelSpec& model, const TrainConfig& config, int workers,
                            int64_t tokens, bool on_gpu = false);

// That of the trained parameters' optimizer state and values, and of the frozen ones' values.
int64_t EstimateCheckpoint(const ModelSpec& model, const TrainConfig& config, bool with_frozen);

// What the blocks keep of one row for the backward pass, with neither recomputation nor LoRA.
int64_t EstimateRowActivations(const ModelSpec& model, Precision precision, int64_t tokens,
                               bool on_gpu = false);

}  // namespace zerod

#endif  // ZEROD_JOB_PLAN_MEMORY_ESTIMATE_H_
