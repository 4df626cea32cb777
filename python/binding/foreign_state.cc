#include "python/binding/foreign_state.h"

#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <random>
#include <vector>

#include "core/job_description.h"
#include "engine/check.h"
#include "engine/zero/stored_types.h"
#include "storage/safetensors.h"

namespace zerod::python {
namespace {

void ReadBytes(const ForeignState& state, const std::string& tensor, const std::string& slot,
               int64_t first_byte, std::span<char> out) {
  const py::gil_scoped_acquire gil;
  (*state.read)(tensor, slot, first_byte, py::memoryview::from_memory(out.data(), std::ssize(out)));
}

void AddTensor(ForeignState& state, const std::string& kind, const std::vector<std::string>& names,
               const std::vector<int64_t>& shape,
               const std::map<std::string, at::ScalarType>& slots, int64_t updates) {
  using enum CheckpointTensor::Kind;
  CheckpointTensor tensor{names.at(0),
                          {names.begin() + 1, names.end()},
                          shape,
                          kind == "parameter" ? kParameter
                          : kind == "frozen"  ? kFrozenParameter
                                              : kBuffer};
  if (tensor.kind == kParameter) tensor.scalars["step"] = updates;
  for (const auto& [slot, type] : slots) tensor.slots[slot] = StoredType(type, tensor.name);
  state.described.tensors.push_back(std::move(tensor));
}

// As one shard, a chunk at a time.
void WriteAsCheckpoint(const ForeignState& state, const std::filesystem::path& dir,
                       const std::string& tag) {
  std::vector<ShardPiece> pieces;
  for (const CheckpointTensor& tensor : state.header().tensors) {
    for (const auto& slot : tensor.slots) {
      pieces.push_back({.name = tensor.name,
                        .slot = slot.first,
                        .dtype = slot.second,
                        .streamed_bytes = tensor.numel() * ElementBytes(slot.second),
                        .read = [&](int64_t first_byte, std::span<char> out) {
                          try {
                            ReadBytes(state, tensor.name, slot.first, first_byte, out);
                            return absl::OkStatus();
                          } catch (const py::error_already_set& error) {
                            return absl::UnknownError(py::str(error.value()).cast<std::string>());
                          }
                        }});
    }
  }
  const CheckpointRoot root(dir);
  const SaveId id{tag, std::to_string(std::random_device()())};
  root.Sweep().IgnoreError();
  const std::string record = ValueOrThrow(root.WriteShard(id, /*rank=*/0, pieces));
  ThrowIfError(root.Publish(id, state.header(), {&record, 1}));
}

}  // namespace

absl::Status ForeignState::Read(const std::string& tensor, const std::string& slot, int64_t offset,
                                std::span<char> out) const {
  const auto found = std::ranges::find(described.tensors, tensor, &CheckpointTensor::name);
  ReadBytes(*this, tensor, slot, offset * ElementBytes(found->slots.at(slot)), out);
  return absl::OkStatus();
}

void BindForeignState(py::module_& module) {
  py::class_<ForeignState>(module, "ForeignState")
      .def(py::init([](const std::string& folder, int64_t steps, int64_t applied,
                       const std::string& user_state, py::object read) {
        ZEROD_REQUIRE(applied >= 0 && applied <= steps, folder, " has applied ", applied, " of ",
                      steps, " steps");
        ForeignState state;
        state.folder = folder;
        state.described = {.step_state = {steps, applied},
                           .config_json = "{}",
                           .job = {{kImportedKey, "true"}, {kStaticScaleKey, "true"}},
                           .user_state = user_state};
        state.read = Hold(std::move(read));
        return state;
      }))
      .def_property_readonly(
          "step", [](const ForeignState& self) { return self.described.step_state.step; })
      .def("set_loss_scale",
           [](ForeignState& self, double scale, int hysteresis, int64_t clean_steps) {
             self.described.step_state.loss_scale = {scale, hysteresis, clean_steps};
             self.described.job.erase(kStaticScaleKey);
           })
      .def("add", &AddTensor)
      .def("write", &WriteAsCheckpoint);
}

}  // namespace zerod::python
