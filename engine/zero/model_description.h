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
    std::set<int> units;
    std::vector<std::string> aliases;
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
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_MODEL_DESCRIPTION_H_
