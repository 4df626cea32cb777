#include "core/config/config.h"

#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "core/config/relaxed_json.h"
#include "core/step_rule.h"
#include "engine/check.h"
#include "python/binding/binding.h"

namespace zerod::python {

void BindConfig(py::module_& module) {
  using Kind = OptimizerConfig::Kind;
  py::enum_<Kind>(module, "UpdateKind")
      .value("adam", Kind::kAdam)
      .value("adamw", Kind::kAdamW)
      .value("sgd", Kind::kSgd)
      .value("lion", Kind::kLion)
      .value("adagrad", Kind::kAdagrad)
      .value("adamw8bit", Kind::kAdamW8bit)
      .value("muon", Kind::kMuon)
      .value("lamb", Kind::kLamb);
  py::class_<OptimizerConfig>(module, "Update")
      .def(py::init())
      .def_readwrite("kind", &OptimizerConfig::kind)
      .def_readwrite("lr", &OptimizerConfig::lr)
      .def_readwrite("weight_decay", &OptimizerConfig::weight_decay)
      .def_property(
          "betas", [](const OptimizerConfig& self) { return std::pair(self.beta1, self.beta2); },
          [](OptimizerConfig& self, std::pair<double, double> betas) {
            std::tie(self.beta1, self.beta2) = betas;
          })
      .def_readwrite("eps", &OptimizerConfig::eps)
      .def_readwrite("bias_correction", &OptimizerConfig::bias_correction)
      .def_readwrite("momentum", &OptimizerConfig::momentum)
      .def_readwrite("dampening", &OptimizerConfig::dampening)
      .def_readwrite("nesterov", &OptimizerConfig::nesterov)
      .def_readwrite("lr_decay", &OptimizerConfig::lr_decay)
      .def_readwrite("initial_accumulator_value", &OptimizerConfig::initial_accumulator)
      .def_readwrite("min_coeff", &OptimizerConfig::min_coeff)
      .def_readwrite("max_coeff", &OptimizerConfig::max_coeff)
      .def("for_parameter", [](const OptimizerConfig& self, const std::string& name,
                               size_t dimensions) { return ForParameter(self, name, dimensions); });

  py::class_<LossScaleConfig>(module, "LossScaleConfig")
      .def_readonly("dynamic", &LossScaleConfig::dynamic)
      .def_readonly("initial", &LossScaleConfig::initial)
      .def_readonly("minimum", &LossScaleConfig::minimum)
      .def_readonly("window", &LossScaleConfig::window);

  using Config = const TrainConfig&;
  py::class_<TrainConfig>(module, "Config")
      .def(py::init([](const std::string& json, int workers) {
        return ValueOrThrow(ParseConfig(json, workers));
      }))
      .def_property_readonly("rows", [](Config self) { return self.batch.rows; })
      .def_property_readonly("micro_batches", [](Config self) { return self.batch.micro_batches; })
      .def_property_readonly("precision", [](Config self) { return PrecisionName(self.precision); })
      .def_property_readonly("stage", [](Config self) { return self.zero.stage; })
      .def_property_readonly("is_for_built_in_models",
                             [](Config self) { return self.recompute || self.lora.rank > 0; })
      .def_readonly("optimizer", &TrainConfig::optimizer)
      .def_readonly("loss_scale", &TrainConfig::loss_scale)
      .def_readonly("gradient_clipping", &TrainConfig::gradient_clipping)
      .def_readonly("quantize", &TrainConfig::quantize)
      .def_readonly("reproducible", &TrainConfig::reproducible)
      .def("lr", [](Config self, int64_t applied) { return LearningRate(self.schedule, applied); })
      .def("betas", [](Config self, int64_t applied) {
        const std::optional<Betas> betas = ScheduledBetas(self.schedule, applied);
        return betas ? std::optional(std::pair(betas->beta1, betas->beta2)) : std::nullopt;
      });
  module.def("strict_json", [](const std::string& text) { return StrictJson(text); });
}

}  // namespace zerod::python
