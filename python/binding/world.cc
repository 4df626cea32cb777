#include "zerod/world.h"

#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "engine/comm/connect.h"
#include "engine/device/device.h"
#include "engine/device/tensor_heap.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/construction.h"
#include "python/binding/binding.h"

namespace zerod::python {

void BindWorld(py::module_& module) {
  py::class_<World>(module, "World")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, const std::string& prefix,
                       int rank, int size, int local_rank, const std::string& address,
                       at::Device device,
                       const std::optional<c10::intrusive_ptr<c10d::Backend>>& nccl) {
        const py::gil_scoped_release release;
        const ConnectOptions options{.host = {.rank = rank, .size = size, .address = address},
                                     .device = device,
                                     .nccl = nccl.value_or(nullptr)};
        return World(Connect(c10::make_intrusive<c10d::PrefixStore>(prefix, store), options),
                     local_rank);
      }))
      .def_property_readonly("rank", &World::rank)
      .def_property_readonly("size", &World::size)
      .def_property_readonly("local_rank", &World::local_rank)
      .def_property_readonly("device", &World::device)
      .def_property_readonly("has_lost_peer",
                             [](const World& self) { return self.communicator().has_lost_peer(); })
      .def("barrier", &World::Barrier, WithoutGil())
      .def(
          "take_shard",
          [](const World& self, const at::Tensor& value, int root) {
            const PlainOps plain;
            return TakeShard(value, "parameter", root, self.communicator());
          },
          WithoutGil())
      .def(
          "join_shards",
          [](const World& self, const at::Tensor& shard, int64_t numel) {
            const PlainOps plain;
            return JoinShards(shard, numel, "parameter", self.communicator());
          },
          WithoutGil());
  module.def("choose_device", [](const std::string& requested, int local_rank) {
    return ChooseDevice(requested, local_rank);
  });
  module.def("install_tensor_heap", &InstallTensorHeap);
}

}  // namespace zerod::python
