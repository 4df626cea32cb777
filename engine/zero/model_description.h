// All that the engine's core knows of a model. Any front end can make one.

#ifndef ZEROD_ENGINE_ZERO_MODEL_DESCRIPTION_H_
#define ZEROD_ENGINE_ZERO_MODEL_DESCRIPTION_H_

#include <ATen/core/Tensor.h>

#include <set>
#include <string>
#include <vector>

#include "core/bucket_plan.h"
#include "zerod/layer_hooks.h"

namespace zerod {

struct ModelDescription {
  struct Parameter {
    std::string name;
    at::Tensor tensor;
    std::vector<int64_t> shape;
    std::set<int> units;
    std::vector<std::string> aliases;
    at::Tensor shard;        // From TakeShard(), if `tensor` has given up its value already.
    bool is_linear = false;  // It is the weight of a linear layer that may be quantized.
  };
  struct Buffer {
    std::string name;
    at::Tensor tensor;
    bool keeps_type = false;
  };

  std::vector<std::string> units;     // Their names, in the order in which they will likely run.
  std::vector<Parameter> parameters;  // Floating, and each once.
  std::vector<Buffer> buffers;
  std::vector<MaximaTracker*> trackers;
  // As code written for DeepSpeed expects: a sharded parameter is an empty tensor, where it would
  // be hidden, and a write to an unsharded one reaches the master weights, where it would be
  // refused.
  bool deepspeed_parameters = false;
  // Whether backward begins by freeing much, as it does after a loss over all the logits at once.
  bool frees_early = false;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_MODEL_DESCRIPTION_H_
