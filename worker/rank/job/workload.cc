#include "worker/rank/job/workload.h"

#include "engine/zero/engine_core.h"

namespace zerod {

std::vector<ParameterSpec> ListTensors(EngineBase& engine, bool with_frozen) {
  ShardedModel& model = engine.core().model();
  std::vector<ParameterSpec> specs;
  for (const Parameter& parameter : model.parameters()) {
    if (with_frozen || parameter.bucket->trained())
      specs.push_back({parameter.name, parameter.shape});
  }
  for (const ModelDescription::Buffer& buffer : model.buffers()) {
    if (buffer.tensor.is_floating_point())
      specs.push_back({buffer.name, buffer.tensor.sizes().vec()});
  }
  return specs;
}

}  // namespace zerod
