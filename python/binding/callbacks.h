// How the training loop calls back into Python.

#ifndef ZEROD_PYTHON_BINDING_CALLBACKS_H_
#define ZEROD_PYTHON_BINDING_CALLBACKS_H_

#include <torch/nn/module.h>

#include <string>
#include <utility>

#include "python/binding/binding.h"
#include "zerod/error.h"

namespace zerod::python {

// An exception in `function` fails the job, unless it comes of a lost peer.
template <typename Result, typename... Args>
Result CallUser(const Held& function, const Args&... args) {
  const py::gil_scoped_acquire gil;
  try {
    return (*function)(args...).template cast<Result>();
  } catch (const py::error_already_set& error) {
    const auto [message, lost_peer] = py::module_::import("zerod.failures")
                                          .attr("describe")(error.value(), error.trace())
                                          .cast<std::pair<std::string, bool>>();
    if (lost_peer) throw PeerLostError(message);
    throw UsageError(message);
  }
}

// Lets the training loop put a Python module into evaluation mode, and back.
class ModeSwitch : public torch::nn::Module {
 public:
  explicit ModeSwitch(Held train) : train_(std::move(train)) {}
  void train(bool on) override { CallUser<void>(train_, on); }

 private:
  Held train_;
};

}  // namespace zerod::python

#endif  // ZEROD_PYTHON_BINDING_CALLBACKS_H_
