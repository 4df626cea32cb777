// Python as a rank of a coordinator's job: a script's, or a zerod.Program's.

#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/check.h"
#include "host/gpu.h"
#include "host/host.h"
#include "host/openmp.h"
#include "host/sandbox/confine.h"
#include "python/binding/callbacks.h"
#include "python/binding/engine.h"
#include "rpc/conventions.h"
#include "rpc/endpoint.h"
#include "worker/rank/job/script_authority.h"
#include "worker/rank/link/coordinator_link.h"
#include "worker/rank/link/peer_address.h"
#include "zerod/program.h"

namespace zerod::python {
namespace {

// Returns whether the process must now exec, which leaves only this thread.
bool ConfineForExec(std::vector<std::filesystem::path> readable) {
  const Roots roots = Roots::FromEnvironment();
  if (!roots.limited() || FindVariable(kConfinedVariable)) return false;
  readable.push_back(std::filesystem::path(Variable(kCredentialsVariable)) / kCaFile);
  ThrowIfError(Confine(roots, readable,
                       WorkersDevice() == "cuda" ? Devices::kGpus : Devices::kSharedMemory));
  setenv(kConfinedVariable, "1", /*overwrite=*/1);
  return true;
}

// There is one, and it outlives the interpreter.
class ScriptRank {
 public:
  static ScriptRank* Join() {
    absl::StatusOr<std::unique_ptr<CoordinatorLink>> link = CoordinatorLink::FromEnvironment();
    if (!link.ok()) {
      std::cerr << "cannot join a job: " << link.status().message() << '\n';
      std::_Exit(absl::IsPermissionDenied(link.status()) ? kExitDeclined : 2);
    }
    RemoveOpenMpRegistration(getpid());
    return instance = new ScriptRank(*std::move(link));
  }

  CoordinatorLink& link() { return *link_; }
  const RankAssignment& assignment() const { return link_->assignment(); }
  std::shared_ptr<StepAuthority> coordinator() const { return authority_; }

  // The job's end kills the process, so by then Python must have closed the script's files.
  static void FinishAtExit() {
    Py_AtExit([] {
      if (getpid() != instance->pid_) return;
      const absl::Status status = instance->link_->Finish({.peak_rss_bytes = PeakResidentBytes()});
      if (!status.ok()) instance->link_->Fail(status).IgnoreError();
      std::_Exit(status.ok() ? 0 : 1);
    });
  }

 private:
  explicit ScriptRank(std::unique_ptr<CoordinatorLink> link)
      : link_(std::move(link)), authority_(std::make_shared<ScriptAuthority>(*link_)) {}

  static inline ScriptRank* instance = nullptr;
  const pid_t pid_ = getpid();
  std::unique_ptr<CoordinatorLink> link_;
  std::shared_ptr<ScriptAuthority> authority_;
};

void BindScriptRank(py::module_& module) {
  using Self = ScriptRank;
  py::class_<Self, std::unique_ptr<Self, py::nodelete>>(module, "ScriptRank")
      .def_static("join", &Self::Join, py::return_value_policy::reference, WithoutGil())
      .def_property_readonly("rank", [](Self& self) { return self.assignment().rank; })
      .def_property_readonly("size", [](Self& self) { return self.assignment().world_size; })
      .def_property_readonly("generation", [](Self& self) { return self.assignment().generation; })
      .def_property_readonly(
          "out_dir",
          [](Self& self) { return std::filesystem::path(self.assignment().job.out_dir); })
      .def_property_readonly(
          "script",
          [](Self& self) {
            const ScriptSpec& script = std::get<ScriptSpec>(self.assignment().job.workload);
            py::list args;
            for (const std::string& word : script.args) args.append(py::bytes(word));
            return py::make_tuple(args, py::bytes(script.directory), script.no_local_rank);
          })
      .def_property_readonly("coordinator", &Self::coordinator)
      .def("choose_address",
           [](Self& self) { return ValueOrThrow(ChoosePeerAddress(self.link())); })
      .def("set", [](Self& self, const std::string& key,
                     const std::string& value) { ThrowIfError(self.link().StoreSet(key, value)); })
      .def("get", [](Self& self,
                     const std::string& key) { return ValueOrThrow(self.link().StoreGet(key)); })
      .def("fail",
           [](Self& self, const std::string& message, bool lost_peer) {
             // If the coordinator is gone, the log has it.
             self.link()
                 .Fail(lost_peer ? absl::UnavailableError(message)
                                 : absl::InvalidArgumentError(message))
                 .IgnoreError();
           })
      .def_static("finish_at_exit", &Self::FinishAtExit);
}

Program::Started StartModel(const Held& start, Job& job) {
  const py::gil_scoped_acquire gil;
  auto [engine, train, loss] =
      CallUser<std::tuple<std::shared_ptr<PythonEngine>, py::object, py::object>>(
          start, job.world(), job.config(), job.coordinator());
  // Python keeps the batch, which may be of any class.
  return {std::make_shared<ModeSwitch>(Hold(train)), engine,
          [loss = Hold(loss)](const Batch&) { return CallUser<at::Tensor>(loss); }};
}

Dataset OpenData(const Held& open) {
  const py::gil_scoped_acquire gil;
  auto [rows, read, version] = CallUser<std::tuple<int64_t, py::object, std::string>>(open);
  return {rows,
          [read = Hold(read)](std::span<const int64_t> numbers) {
            CallUser<void>(read, std::vector(numbers.begin(), numbers.end()));
            return Batch();
          },
          version};
}

}  // namespace

void BindRank(py::module_& module) {
  module.def("confine_for_exec", &ConfineForExec);
  module.attr("SCRIPT_OUTPUT_VARIABLE") = kScriptOutputVariable;
  BindScriptRank(module);
  py::class_<Program>(module, "Program")
      .def(py::init())
      .def("add_model",
           [](Program& self, const std::string& name, py::object start) {
             self.AddStarter(
                 name, [held = Hold(std::move(start))](Job& job) { return StartModel(held, job); });
           })
      .def("add_data",
           [](Program& self, const std::string& name, py::object open) {
             self.AddData(name, [held = Hold(std::move(open))] { return OpenData(held); });
           })
      .def("run", &Program::Run, WithoutGil());
}

}  // namespace zerod::python
