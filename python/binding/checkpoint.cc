// Reads a checkpoint with no engine.

#include "storage/checkpoint/checkpoint.h"

#include <ATen/ATen.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <vector>

#include "engine/check.h"
#include "engine/zero/stored_types.h"
#include "python/binding/binding.h"

namespace zerod::python {
namespace {

at::Tensor ReadValue(const Checkpoint& checkpoint, const std::string& name) {
  const CheckpointTensor* entry = checkpoint.Find(name);
  ZEROD_REQUIRE(entry != nullptr, checkpoint.dir().native(), " has no tensor ", name);
  at::Tensor value = at::empty(entry->shape, LoadedType(entry->slots.at(kValueSlot), name));
  ThrowIfError(
      checkpoint.Read(name, kValueSlot, 0, {static_cast<char*>(value.data_ptr()), value.nbytes()}));
  return value;
}

std::vector<std::vector<std::string>> NamesOf(const Checkpoint& checkpoint, bool with_frozen) {
  std::vector<std::vector<std::string>> names;
  for (const CheckpointTensor& tensor : checkpoint.header().tensors) {
    if (!with_frozen && tensor.kind == CheckpointTensor::Kind::kFrozenParameter) continue;
    names.push_back({tensor.name});
    names.back().insert(names.back().end(), tensor.aliases.begin(), tensor.aliases.end());
  }
  return names;
}

}  // namespace

void BindCheckpoint(py::module_& module) {
  py::class_<Checkpoint>(module, "Checkpoint")
      .def(py::init(
          [](const std::filesystem::path& dir) { return ValueOrThrow(Checkpoint::Open(dir)); }))
      .def_property_readonly(
          "user_state", [](const Checkpoint& self) { return py::bytes(self.header().user_state); })
      .def("names", &NamesOf)
      .def("read", &ReadValue, WithoutGil());
}

}  // namespace zerod::python
