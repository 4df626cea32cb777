// Reads a range of a sharded parameter from its owners.

#ifndef ZEROD_ENGINE_ZERO_STATE_ACCESS_H_
#define ZEROD_ENGINE_ZERO_STATE_ACCESS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace zerod {

class EngineCore;
struct Parameter;

// Engine::ReadParameter(), for whoever has only the core.
void ReadParameterRange(EngineCore& core, const Parameter& parameter, int64_t offset,
                        const at::Tensor& out);

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_STATE_ACCESS_H_
