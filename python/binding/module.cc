#include <string>

#include "core/version.h"
#include "python/binding/binding.h"
#include "zerod/error.h"

PYBIND11_MODULE(_C, module) {
  namespace py = pybind11;
  using namespace zerod;  // NOLINT(google-build-using-namespace)

  // The latest is tried first.
  const py::handle error = py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_local_exception<UsageError>(module, "UsageError", error);
  py::register_local_exception<PeerLostError>(module, "PeerLostError", error);
  py::register_local_exception<DivergedError>(module, "DivergedError", error);
  py::register_local_exception<SaveError>(module, "SaveError", error);
  py::register_local_exception<NoCheckpointError>(module, "NoCheckpointError", error);
  py::register_local_exception<DamagedCheckpointError>(module, "DamagedCheckpointError", error);
  module.attr("version") = std::string(kVersion);

  python::BindConfig(module);
  python::BindWorld(module);
  python::BindEngine(module);
  python::BindCheckpoint(module);
  python::BindForeignState(module);
  python::BindRank(module);
  python::BindTransformersRank(module);
  python::BindClient(module);
}
