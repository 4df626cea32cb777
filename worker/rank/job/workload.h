// What the training loop trains: a model in its engine, with its data.

#ifndef ZEROD_WORKER_RANK_JOB_WORKLOAD_H_
#define ZEROD_WORKER_RANK_JOB_WORKLOAD_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/hf/export_model.h"
#include "zerod/engine.h"

namespace zerod {

class Workload {
 public:
  enum class Split { kTrain, kEval };

  struct Loss {
    at::Tensor sum;      // Over the rows' targets.
    int64_t tokens = 0;  // For the job's speed.
  };

  virtual ~Workload() = default;

  virtual EngineBase& engine() = 0;
  virtual torch::nn::Module& module() = 0;

  // 0 if the job has no such data.
  virtual int64_t CountRows(Split split) const = 0;
  virtual int64_t CountTargets(Split split, int64_t row) const = 0;
  // Collective, so it runs the model even with no rows, and then adds nothing. `seed` is for random
  // numbers in reading the rows.
  virtual Loss Forward(Split split, std::span<const int64_t> rows, uint64_t seed) = 0;
  // Collective. Returns the weights' hash. Only the rank that `writes` makes files of them. Its
  // only collectives are the calls of `read`, and it stops at one that fails.
  virtual absl::StatusOr<std::string> Export(bool writes, const WeightReader& read) = 0;
};

// The parameters and the floating buffers, each by its first name, as in a checkpoint.
std::vector<ParameterSpec> ListTensors(EngineBase& engine, bool with_frozen = true);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_WORKLOAD_H_
