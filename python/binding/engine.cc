#include "python/binding/engine.h"

#include <ATen/ATen.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "engine/check.h"
#include "engine/nn/linear_function.h"
#include "engine/state/checkpoint_folder.h"
#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/functorch.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/step_authority.h"
#include "python/binding/foreign_state.h"
#include "python/binding/python_optimizer.h"

namespace zerod::python {
namespace {

EngineCore::OptimizerMaker MakerOf(const Blueprint& blueprint,
                                   const std::shared_ptr<PythonEngine::Settings>& settings) {
  if (blueprint.fused.empty() && !blueprint.in_python) return {};
  *settings = blueprint.fused;
  const auto make = [&blueprint, settings](Resources& resources,
                                           const std::vector<Bucket*>& buckets) {
    if (blueprint.in_python) return MakePythonOptimizer(buckets, blueprint.in_python);
    return MakeFusedOptimizer(resources, buckets,
                              [settings](const Parameter& parameter, const StepDecision&) {
                                return settings->at(parameter.group);
                              });
  };
  return {make, /*is_fused=*/!blueprint.in_python};
}

std::shared_ptr<PythonEngine> NewEngine(const Blueprint& blueprint, const World& world,
                                        const std::string& config) {
  const py::gil_scoped_release release;
  return OwnInThisProcess(std::make_unique<PythonEngine>(blueprint, world, config));
}

// A call of a unit, between a module's two hooks.
struct UnitCall {
  std::shared_ptr<PythonEngine> engine;
  std::optional<internal::Scheduler::Visit> visit;

  std::vector<at::Tensor> End(std::vector<at::Tensor> outputs) {
    const absl::Cleanup leave = [this] { visit.reset(); };
    std::vector<at::Tensor*> places;
    places.reserve(outputs.size());
    for (at::Tensor& output : outputs) places.push_back(&output);
    visit.value().Finish(places);
    return outputs;
  }
};

void BindBlueprint(py::module_& module) {
  py::class_<Fp8Product, std::shared_ptr<Fp8Product>>(module, "Fp8Product")
      .def(py::init([](int64_t history, bool use_latest) {
        return std::make_shared<Fp8Product>(Fp8Options{history, use_latest});
      }))
      .def_readwrite("amax_history", &Fp8Product::amax_history)
      .def("__call__", &Fp8Product::Run);

  py::class_<Blueprint>(module, "Blueprint")
      .def(py::init([](std::vector<std::string> units) {
        Blueprint blueprint;
        blueprint.model.units = std::move(units);
        return blueprint;
      }))
      .def("add_parameter",
           [](Blueprint& self, const std::vector<std::string>& names, const at::Tensor& tensor,
              const std::vector<int64_t>& shape, const std::set<int>& units,
              const std::optional<at::Tensor>& shard, bool is_linear) {
             self.model.parameters.push_back({names.at(0),
                                              tensor,
                                              shape,
                                              units,
                                              {names.begin() + 1, names.end()},
                                              shard.value_or(at::Tensor()),
                                              is_linear});
           })
      .def("add_buffer",
           [](Blueprint& self, const std::string& name, const at::Tensor& tensor) {
             self.model.buffers.push_back({name, tensor, /*keeps_type=*/true});
           })
      .def("add_fp8_layer",
           [](Blueprint& self, const std::shared_ptr<Fp8Product>& layer) {
             self.model.trackers.push_back(self.fp8_layers.emplace_back(layer).get());
           })
      .def("add_group",
           [](Blueprint& self, const std::vector<at::Tensor>& parameters, double lr_scale,
              std::optional<double> weight_decay) {
             self.options.groups.push_back({parameters, lr_scale, weight_decay});
           })
      .def("use_fused", [](Blueprint& self,
                           const std::vector<OptimizerConfig>& updates) { self.fused = updates; })
      .def("use_python",
           [](Blueprint& self, py::object update) { self.in_python = Hold(std::move(update)); })
      .def("use_coordinator",
           [](Blueprint& self, const std::shared_ptr<StepAuthority>& coordinator) {
             self.options.coordinator = coordinator;
           });
}

// Calls a method of the engine's core.
template <typename Result, typename... Args>
auto OfCore(Result (EngineCore::*method)(Args...)) {
  return [method](PythonEngine& self, Args... args) {
    return (self.core().*method)(std::move(args)...);
  };
}

void SaveTo(PythonEngine& engine, const std::filesystem::path& dir, const std::string& tag,
            const std::string& user_state, bool with_frozen) {
  engine.core().RequireUntouchedWeights();
  engine.core()
      .state()
      .StartSave(CheckpointSink(dir, tag),
                 {.user_state = user_state, .max_copy_bytes = 0, .with_frozen = with_frozen})
      ->Commit();
}

using Origin = std::variant<std::filesystem::path, const ForeignState*>;

LoadResult LoadFrom(PythonEngine& engine, const Origin& origin, const LoadOptions& options) {
  EngineCore& core = engine.core();
  core.BeginWrite();
  core.DropGradients();
  const auto* folder = std::get_if<std::filesystem::path>(&origin);
  if (folder == nullptr) return core.state().Load(*std::get<const ForeignState*>(origin), options);
  return core.state().Load(
      *OpenCheckpoint(core.world().communicator(), folder->parent_path(), folder->filename())
           .source,
      options);
}

}  // namespace

PythonEngine::PythonEngine(const Blueprint& blueprint, const World& world,
                           const std::string& config, std::shared_ptr<Settings> settings)
    : EngineBase(std::make_unique<EngineCore>(blueprint.model, world, config, blueprint.options,
                                              MakerOf(blueprint, settings))),
      fp8_layers_(blueprint.fp8_layers),
      settings_(std::move(settings)) {}

StepResult PythonEngine::Update(Settings settings, double lr) {
  *settings_ = std::move(settings);
  return core().EndStep(lr);
}

void PythonEngine::TakeBack(const std::vector<at::Tensor>& parameters, std::optional<int> writer) {
  const PlainOps plain;
  std::vector<Bucket*> written;
  if (writer) core().BeginWrite();
  for (const at::Tensor& tensor : parameters) {
    Parameter& parameter = core().model().Find(tensor);
    if (writer) core().ShareWeights(parameter, *writer);
    parameter.bucket->TakeBack(parameter);
    if (writer && std::ranges::count(written, parameter.bucket) == 0) {
      written.push_back(parameter.bucket);
    }
  }
  if (writer) core().scheduler()->Settle();
  for (Bucket* bucket : written) bucket->Republish();
}

FlatArray PythonEngine::ViewPiece(const Parameter& parameter, const std::string& what) {
  if (what == "value") return Piece(parameter, parameter.bucket->values());
  if (what == "gradient") return Piece(parameter, core().GradientSum(parameter));
  return core().OptimizerOf(parameter).GetState(parameter, what);
}

at::Tensor PythonEngine::GetPiece(const at::Tensor& parameter, const std::string& what) {
  const PlainOps plain;
  return ViewPiece(core().model().Find(parameter), what).Read().to(world().device(), at::kFloat) /
         (what == "gradient" ? loss_scale() : 1);
}

void PythonEngine::SetPiece(const at::Tensor& parameter, const std::string& what,
                            const at::Tensor& value) {
  const PlainOps plain;
  core().BeginWrite();
  Parameter& found = core().model().Find(parameter);
  const FlatArray piece = ViewPiece(found, what);
  ZEROD_REQUIRE(value.numel() == piece.numel(), "this rank has ", piece.numel(), " elements of ",
                found.name, ", and was given ", value.numel());
  piece.CopyFrom(what == "gradient" ? value.flatten().to(at::kFloat) * loss_scale()
                                    : value.flatten());
  if (what == "gradient") {
    found.used = true;
  } else if (what == "value") {
    core().scheduler()->Settle();
    found.bucket->Republish();
  }
}

void PythonEngine::SetBuffers(const NamedTensors& buffers) {
  std::vector<ModelDescription::Buffer> described;
  described.reserve(buffers.size());
  for (const auto& [name, tensor] : buffers) described.push_back({name, tensor});
  core().model().set_buffers(std::move(described));
}

void BindEngine(py::module_& module) {
  const py::class_<StepAuthority, std::shared_ptr<StepAuthority>> authority(module, "Coordinator");
  BindBlueprint(module);
  py::class_<StepResult>(module, "StepResult")
      .def_readonly("skipped", &StepResult::skipped)
      .def_readonly("loss", &StepResult::loss)
      .def_readonly("grad_norm", &StepResult::grad_norm);
  py::class_<UnitCall>(module, "UnitCall").def("end", &UnitCall::End);

  using Self = PythonEngine;
  py::class_<Self, std::shared_ptr<Self>>(module, "Engine")
      .def(py::init(&NewEngine))
      .def(
          "enter",
          [](const std::shared_ptr<Self>& self, int unit) {
            auto call = std::make_unique<UnitCall>(self);
            call->visit.emplace(*self->core().scheduler(), unit);
            return call;
          },
          WithoutGil())
      .def("backward", OfCore(&EngineCore::RunMicroStep), WithoutGil())
      .def("begin_micro_step", OfCore(&EngineCore::BeginMicroStep), WithoutGil())
      .def("end_micro_step", OfCore(&EngineCore::EndMicroStep), WithoutGil())
      .def("complete_gradients", OfCore(&EngineCore::CompleteGradients), WithoutGil())
      .def("drop_gradients", OfCore(&EngineCore::DropGradients))
      .def("adopt_writes", OfCore(&EngineCore::RequireUntouchedWeights))
      .def("adopt_coordinator", OfCore(&EngineCore::AdoptCoordinator))
      .def("step", &Self::Update, WithoutGil())
      .def("count_tokens", &Self::CountTokens)
      .def_property_readonly("in_micro_step",
                             [](Self& self) { return self.core().in_micro_step(); })
      .def_property_readonly("micro_steps", [](Self& self) { return self.core().micro_steps(); })
      .def_property_readonly("micro_batch", &Self::micro_batch)
      .def_property_readonly("steps", &Self::steps)
      .def_property_readonly("loss_scale", &Self::loss_scale)
      .def("is_sharded",
           [](Self& self, const at::Tensor& parameter) {
             return self.core().model().Find(parameter).bucket->transient();
           })
      .def(
          "lend",
          [](Self& self, const at::Tensor& tensor) {
            const PlainOps plain;
            Parameter& parameter = self.core().model().Find(tensor);
            parameter.bucket->Lend(parameter);
          },
          WithoutGil())
      .def("take_back", &Self::TakeBack, WithoutGil())
      .def("get_parameter", &Self::GetParameter, WithoutGil())
      .def("set_parameter", &Self::SetParameter, WithoutGil())
      .def("get_gradient", &Self::GetGradient, WithoutGil())
      .def("set_gradient", &Self::SetGradient, WithoutGil())
      .def("get_optimizer_state", &Self::GetOptimizerState, WithoutGil())
      .def("set_optimizer_state", &Self::SetOptimizerState, WithoutGil())
      .def("get_piece", &Self::GetPiece)
      .def("set_piece", &Self::SetPiece, WithoutGil())
      .def("set_buffers", &Self::SetBuffers)
      .def("save", &SaveTo, WithoutGil())
      .def("load", [](Self& self, const Origin& origin, bool weights_only, bool strict) {
        std::optional<py::gil_scoped_release> release(std::in_place);
        const LoadResult result =
            LoadFrom(self, origin, {.weights_only = weights_only, .strict = strict});
        release.reset();
        return py::bytes(result.user_state);
      });

  module.def(
      "linear",
      [](const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
        std::vector<int64_t> shape = input.sizes().vec();
        shape.back() = weight.size(0);
        return ApplyLinear(input.reshape({-1, weight.size(1)}), weight, bias.value_or(at::Tensor()),
                           WeightLayout::kOutIn)
            .view(shape);
      },
      WithoutGil());
  // Whether this thread's backward goes on to parameters' gradients, as autograd.grad() does not.
  module.def("backward_accumulates",
             [] { return !BackwardWantsSomeInputs() && !InsideTransform(); });
  module.def("call_after_backward", [](py::object function) {
    CallAfterBackward([held = Hold(std::move(function))] {
      const py::gil_scoped_acquire gil;
      (*held)();
    });
  });
}

}  // namespace zerod::python
