// What an engine needs to know of parameters that were built under zerod/construction.h.

#ifndef ZEROD_ENGINE_ZERO_CONSTRUCTION_H_
#define ZEROD_ENGINE_ZERO_CONSTRUCTION_H_

#include <ATen/core/Tensor.h>

#include <string>

#include "engine/comm/communicator.h"

namespace zerod {

// Whether a ShardedScope has sharded `parameter`, and no engine has taken it yet.
bool AwaitsEngine(const at::Tensor& parameter);

// Collective. This rank's share of `root`'s value. The shares are of one size.
at::Tensor TakeShard(const at::Tensor& value, const std::string& name, int root,
                     Communicator& communicator);
// Collective. The first `numel` elements of all ranks' shares.
at::Tensor JoinShards(const at::Tensor& shard, int64_t numel, const std::string& name,
                      Communicator& communicator);

// Collective. Rank 0's value of a parameter that no engine has taken yet, flat, however it was
// built.
at::Tensor ConstructedValue(const at::Tensor& parameter, const std::string& name,
                            Communicator& communicator);

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_CONSTRUCTION_H_
