#include "engine/zero/sharded_model.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/chunk_sizes.h"
#include "core/shape.h"
#include "engine/check.h"
#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/hidden_parameter.h"
#include "engine/zero/construction.h"
#include "engine/zero/gradient_reducer.h"

namespace zerod {
namespace {

void RequireUsable(const ModelDescription& description) {
  std::unordered_map<const void*, const std::string*> by_memory;
  for (const auto& [name, tensor, shape, units, aliases, shard, is_linear] :
       description.parameters) {
    ZEROD_REQUIRE(!tensor.is_meta(), name, " is on the meta device, and has no value");
    if (AwaitsEngine(tensor)) continue;
    ZEROD_REQUIRE(!IsHidden(tensor) && !IsCollected(tensor), name,
                  " belongs to another engine, or was sharded by one that has ended");
    ZEROD_REQUIRE(tensor.is_leaf() && tensor.layout() == at::kStrided, name,
                  " must be a dense leaf tensor to be a parameter");
    if (tensor.numel() == 0) continue;
    const auto [other, is_new] = by_memory.emplace(tensor.const_data_ptr(), &name);
    ZEROD_REQUIRE(is_new, *other->second, " and ", name,
                  " are two tensors over one memory, and would drift apart. To tie weights, "
                  "register the same tensor in both modules");
  }
}

}  // namespace

ShardedModel::ShardedModel(Resources& resources, const ModelDescription& description,
                           const TrainConfig& config, bool trains)
    : resources_(resources),
      buffers_(description.buffers),
      unit_buckets_(description.units.size()) {
  RequireUsable(description);

  std::vector<BucketMember> members;
  int64_t elements = 0;
  for (const auto& [name, tensor, shape, units, aliases, shard, is_linear] :
       description.parameters) {
    by_tensor_[tensor.unsafeGetTensorImpl()] =
        &parameters_.emplace_back(Parameter{name, aliases, tensor, shape, shard});
    members.push_back({.numel = ElementsOfShape(shape),
                       .units = units,
                       .trained = trains && tensor.requires_grad(),
                       .is_matrix = shape.size() > 1,
                       .fits_16_bits = resources.frozen_matrix_type.has_value(),
                       .quantizable = is_linear && aliases.empty() && IsBaseLayer(name)});
    elements += members.back().numel;
  }
  if (!config.zero.optimizer_path.empty() || !config.zero.param_path.empty()) {
    resources.disk.emplace(DiskTile(elements / resources.communicator.size()));
  }
  const std::vector<PlannedBucket> planned = PlanBuckets(members, config);
  ZEROD_REQUIRE(!config.quantize ||
                    std::ranges::any_of(planned, &BucketKind::quantized, &PlannedBucket::kind),
                "zerod.quantize is nf4, but the module has no frozen linear layer to quantize");

  const int engine = resources.communicator.NewUser();
  for (const auto& [kind, indices, units] : planned) {
    std::string name;
    for (const int unit : units) name += (name.empty() ? "" : " and ") + description.units[unit];
    name = c10::str(kind.persistent ? "the persistent parameters" : name,
                    kind.trained     ? ""
                    : kind.quantized ? ", quantized,"
                                     : ", frozen,",
                    " in engine ", engine);
    std::vector<Parameter*> parameters;
    parameters.reserve(indices.size());
    for (const size_t index : indices) parameters.push_back(&parameters_[index]);
    Bucket& bucket = buckets_.emplace_back(resources, name, parameters, kind);
    if (kind.trained) trained_.push_back(&bucket);
    for (const int unit : units) unit_buckets_[unit].push_back(&bucket);
  }
}

std::vector<ParameterGroup> ShardedModel::AssignGroups(const EngineOptions& options) {
  std::vector<ParameterGroup> groups = options.groups;
  const size_t rest = groups.size();
  for (Parameter& parameter : parameters_) parameter.group = rest;
  for (size_t i = 0; i < rest; ++i) {
    const ParameterGroup& group = groups[i];
    ZEROD_REQUIRE(group.lr_scale >= 0 && group.weight_decay.value_or(0) >= 0, "parameter group ", i,
                  " has a negative lr_scale or weight_decay");
    ZEROD_REQUIRE(!options.optimizer || !group.weight_decay, "parameter group ", i,
                  " has a weight_decay; with your own optimizer, set it in the factory");
    for (const at::Tensor& tensor : group.parameters) {
      Parameter& parameter = Find(tensor);
      ZEROD_REQUIRE(parameter.group == rest || parameter.group == i, parameter.name,
                    " is in parameter groups ", parameter.group, " and ", i);
      parameter.group = i;
    }
  }
  if (std::ranges::any_of(parameters_, [&](const Parameter& parameter) {
        return parameter.group == rest && parameter.bucket->trained();
      })) {
    groups.emplace_back();
  }
  return groups;
}

void ShardedModel::Load(const Initializer& initializer, bool trained, bool frozen) {
  Communicator& communicator = resources_.communicator;
  for (Bucket& bucket : buckets_) {
    bucket.Load([&](const Parameter& parameter, int64_t offset, const at::Tensor& out) {
      if (!(bucket.trained() ? trained : frozen)) return false;
      if (!initializer) {
        const at::Tensor value =
            parameter.initial_shard.defined()
                ? JoinShards(parameter.initial_shard, parameter.range.size(), parameter.name,
                             communicator)
                : ConstructedValue(parameter.tensor, parameter.name, communicator);
        out.copy_(value.narrow(0, offset, out.numel()));
        // Whoever else holds the shard, its memory is needed for the next buckets.
        if (parameter.initial_shard.defined()) parameter.initial_shard.set_();
      } else if (out.numel() > 0) {
        initializer(parameter.name, offset, out);
      }
      return true;
    });
    for (const Parameter* parameter : bucket.parameters()) {
      SetTensorName(parameter->tensor, parameter->name);
      parameter->tensor.mutable_grad().reset();
      if (!bucket.trained()) parameter->tensor.set_requires_grad(false);
    }
  }
  for (const auto& [name, tensor, keeps_type] : buffers_) {
    const bool cast = tensor.is_floating_point() && !keeps_type;
    const at::Tensor value =
        tensor.to(communicator.device(), cast ? resources_.dtype : tensor.scalar_type())
            .contiguous();
    communicator.Broadcast("take the initial " + name, value, 0).Wait();
    if (!value.is_same(tensor)) tensor.set_data(value);
  }
  resources_.Trim();
}

Parameter& ShardedModel::Find(const at::Tensor& tensor) const {
  const auto found = by_tensor_.find(tensor.unsafeGetTensorImpl());
  ZEROD_REQUIRE(found != by_tensor_.end(), "a tensor of shape ", tensor.sizes(),
                " is not a parameter of this engine's module");
  return *found->second;
}

}  // namespace zerod
