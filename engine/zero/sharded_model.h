#ifndef ZEROD_ENGINE_ZERO_SHARDED_MODEL_H_
#define ZEROD_ENGINE_ZERO_SHARDED_MODEL_H_

#include <ATen/core/Tensor.h>

#include <deque>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/zero/bucket.h"
#include "engine/zero/model_description.h"
#include "zerod/engine.h"

namespace zerod {

// A model's parameters, sorted into buckets.
class ShardedModel {
 public:
  // Checks the model and plans the layout, but changes nothing. If `trains` is false, every
  // parameter is frozen.
  ShardedModel(Resources& resources, const ModelDescription& description, const TrainConfig& config,
               bool trains);

  // Sets each Parameter::group. Returns the groups, with one more if a trained parameter is in
  // none.
  std::vector<ParameterGroup> AssignGroups(const EngineOptions& options);
  // Collective. Gives the parameters and buffers rank 0's values, or the initializer's. It
  // leaves out the parameters that are `trained` or `frozen`, if that is false.
  void Load(const Initializer& initializer, bool trained, bool frozen);

  std::deque<Parameter>& parameters() { return parameters_; }
  const std::vector<ModelDescription::Buffer>& buffers() const { return buffers_; }
  // For a front end whose modules may replace their buffers.
  void set_buffers(std::vector<ModelDescription::Buffer> buffers) { buffers_ = std::move(buffers); }
  std::deque<Bucket>& buckets() { return buckets_; }
  const std::vector<Bucket*>& trained_buckets() const { return trained_; }
  // By unit.
  const std::vector<std::vector<Bucket*>>& unit_buckets() const { return unit_buckets_; }
  Parameter& Find(const at::Tensor& tensor) const;

 private:
  Resources& resources_;
  std::deque<Parameter> parameters_;
  std::vector<ModelDescription::Buffer> buffers_;
  std::deque<Bucket> buckets_;
  std::vector<Bucket*> trained_;
  std::vector<std::vector<Bucket*>> unit_buckets_;
  std::unordered_map<const c10::TensorImpl*, Parameter*> by_tensor_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_SHARDED_MODEL_H_
