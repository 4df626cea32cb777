#include "engine/zero/state_loader.h"

#include <ATen/ATen.h>

#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "engine/zero/stored_types.h"

namespace zerod {
namespace {

std::string SomeOf(const std::vector<std::string>& names) {
  constexpr size_t kShown = 5;
  if (names.size() <= kShown) return names.empty() ? "nothing" : absl::StrJoin(names, ", ");
  return c10::str(absl::StrJoin(names.begin(), names.begin() + kShown, ", "), " and ",
                  names.size() - kShown, " more");
}

}  // namespace

LoadResult StateLoader::Match(bool strict, bool needs_frozen) {
  std::map<std::string, const CheckpointTensor*> stored;
  for (const CheckpointTensor& entry : source_.header().tensors) {
    stored[entry.name] = &entry;
    for (const std::string& alias : entry.aliases) stored[alias] = &entry;
  }
  LoadResult result;
  std::set<const CheckpointTensor*> used;
  const auto find = [&](const std::string& name, const std::vector<std::string>& aliases,
                        at::IntArrayRef shape) -> const CheckpointTensor* {
    auto found = stored.find(name);
    for (const std::string& alias : aliases) {
      if (found == stored.end()) found = stored.find(alias);
    }
    if (found == stored.end()) {
      result.missing.push_back(name);
      return nullptr;
    }
    ZEROD_REQUIRE(shape == found->second->shape, name, " has shape ", shape, " in the module, but ",
                  at::IntArrayRef(found->second->shape), " in ", source_.location());
    used.insert(found->second);
    return found->second;
  };

  for (const Parameter& parameter : model_.parameters()) {
    if (!needs_frozen && !parameter.bucket->trained() && !stored.contains(parameter.name)) continue;
    const CheckpointTensor* entry = find(parameter.name, parameter.aliases, parameter.shape);
    if (entry == nullptr) continue;
    parameters_.emplace_back(&parameter, entry);
    if (LoadsState(parameter)) optimizer_->RequireLoadable(parameter, *entry);
  }
  for (const ModelDescription::Buffer& buffer : model_.buffers()) {
    const CheckpointTensor* entry = find(buffer.name, {}, buffer.tensor.sizes());
    if (entry != nullptr) buffers_.emplace_back(buffer.tensor, entry);
  }
  for (const CheckpointTensor& entry : source_.header().tensors) {
    if (!used.contains(&entry)) result.unexpected.push_back(entry.name);
  }
  ZEROD_REQUIRE(
      !strict || (result.missing.empty() && result.unexpected.empty()), source_.location(),
      " does not fit the module. Only in the module: ", SomeOf(result.missing),
      ". Only in the checkpoint: ", SomeOf(result.unexpected),
      ". To load the rest, set LoadOptions::strict (in Python, load_module_strict) to false");
  return result;
}

void StateLoader::Load() {
  for (const auto& [parameter, entry] : parameters_) {
    const int64_t offset = OwnedPart(*parameter).begin - parameter->range.begin;
    const auto read = [&](const std::string& slot, const FlatArray& out) {
      Read(*entry, slot, offset, out);
    };
    if (LoadsState(*parameter)) optimizer_->Load(*parameter, *entry, read);
    read(kValueSlot, Piece(*parameter, parameter->bucket->values()));
  }
  for (Bucket& bucket : model_.buckets()) bucket.Republish();
  for (const auto& [tensor, entry] : buffers_) {
    const at::Tensor value = at::empty(tensor.sizes(), tensor.scalar_type());
    Read(*entry, kValueSlot, 0, value.view(-1));
    tensor.copy_(value);
  }
}

void StateLoader::Read(const CheckpointTensor& entry, const std::string& slot, int64_t offset,
                       const FlatArray& out) const {
  const at::ScalarType type = LoadedType(entry.slots.at(slot), entry.name);
  const auto read = [&](Range part, std::span<const at::Tensor> tiles) {
    const bool direct = tiles[0].is_cpu() && tiles[0].scalar_type() == type;
    const at::Tensor stored = direct ? tiles[0] : at::empty(part.size(), type);
    const absl::Status status =
        source_.Read(entry.name, slot, offset + part.begin,
                     {static_cast<char*>(stored.data_ptr()), stored.nbytes()});
    if (absl::IsDataLoss(status)) throw DamagedCheckpointError(std::string(status.message()));
    ThrowIfError(status);
    if (!direct) tiles[0].copy_(stored);
  };
  Sweep().Add({{out, Intent::kWrite}}, read).Run();
}

}  // namespace zerod
