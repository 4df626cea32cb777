// Fills a model and its optimizer from a source, whatever the stage and the ranks that saved it.

#ifndef ZEROD_ENGINE_ZERO_STATE_LOADER_H_
#define ZEROD_ENGINE_ZERO_STATE_LOADER_H_

#include <string>
#include <utility>
#include <vector>

#include "engine/state/state_io.h"
#include "engine/zero/optimizer.h"
#include "engine/zero/sharded_model.h"
#include "zerod/checkpoint.h"

namespace zerod {

class StateLoader {
 public:
  // With no `optimizer`, only the weights and buffers are loaded.
  StateLoader(const StateSource& source, ShardedModel& model, Optimizer* optimizer)
      : source_(source), model_(model), optimizer_(optimizer) {}

  // Pairs the model's tensors with the source's, and throws if they do not fit.
  LoadResult Match(bool strict, bool needs_frozen);
  // Collective, and after Match().
  void Load();

 private:
  bool LoadsState(const Parameter& parameter) const {
    return optimizer_ != nullptr && parameter.bucket->trained();
  }
  void Read(const CheckpointTensor& entry, const std::string& slot, int64_t offset,
            const FlatArray& out) const;

  const StateSource& source_;
  ShardedModel& model_;
  Optimizer* optimizer_;
  std::vector<std::pair<const Parameter*, const CheckpointTensor*>> parameters_;
  std::vector<std::pair<at::Tensor, const CheckpointTensor*>> buffers_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_STATE_LOADER_H_
