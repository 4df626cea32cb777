// What the files of the module zerod._C share. python/zerod/_C.pyi documents the module.

#ifndef ZEROD_PYTHON_BINDING_BINDING_H_
#define ZEROD_PYTHON_BINDING_BINDING_H_

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <memory>
#include <utility>

namespace zerod::python {

namespace py = pybind11;

// For a call that may wait for other ranks, or run autograd.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// An object that may be copied and dropped without the GIL.
using Held = std::shared_ptr<py::object>;
inline Held Hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

// A forked child, such as a DataLoader's, has none of the object's threads to end. It leaves it be.
template <typename T>
std::shared_ptr<T> OwnInThisProcess(std::unique_ptr<T> object) {
  return {object.release(), [parent = getpid()](T* owned) {
            if (getpid() == parent) delete owned;
          }};
}

void BindConfig(py::module_& module);
void BindWorld(py::module_& module);
void BindEngine(py::module_& module);
void BindCheckpoint(py::module_& module);
void BindForeignState(py::module_& module);
void BindRank(py::module_& module);
void BindTransformersRank(py::module_& module);
void BindClient(py::module_& module);

}  // namespace zerod::python

#endif  // ZEROD_PYTHON_BINDING_BINDING_H_
