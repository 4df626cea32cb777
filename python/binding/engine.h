#ifndef ZEROD_PYTHON_BINDING_ENGINE_H_
#define ZEROD_PYTHON_BINDING_ENGINE_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/zero/engine_core.h"
#include "python/binding/binding.h"
#include "zerod/engine.h"
#include "zerod/fp8.h"

namespace zerod::python {

// zerod::Fp8Linear on the tensors of a Python module.
class Fp8Product : public Fp8LinearImpl {
 public:
  explicit Fp8Product(const Fp8Options& options)
      : Fp8LinearImpl(torch::nn::LinearOptions(0, 0).bias(false), options) {}

  at::Tensor Run(const at::Tensor& rows, const at::Tensor& its_weight,
                 const std::optional<at::Tensor>& its_bias) {
    weight = its_weight;
    bias = its_bias.value_or(at::Tensor());
    return Multiply(rows);
  }
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// What an engine is made from. Python fills it in.
struct Blueprint {
  ModelDescription model{.deepspeed_parameters = true, .frees_early = true};
  std::vector<std::shared_ptr<Fp8Product>> fp8_layers;
  EngineOptions options;
  // In place of the config's optimizer: the fused kernel with settings that come with each step, or
  // an optimizer in Python.
  std::vector<OptimizerConfig> fused;  // By group.
  Held in_python;
};

class PythonEngine : public EngineBase {
 public:
  using Settings = std::vector<OptimizerConfig>;  // By group.

  PythonEngine(const Blueprint& blueprint, const World& world, const std::string& config)
      : PythonEngine(blueprint, world, config, std::make_shared<Settings>()) {}

  StepResult Update(Settings settings, double lr);
  void TakeBack(const std::vector<at::Tensor>& parameters, std::optional<int> writer);
  // `what` is "value", "gradient" or a key of the optimizer's state.
  at::Tensor GetPiece(const at::Tensor& parameter, const std::string& what);
  void SetPiece(const at::Tensor& parameter, const std::string& what, const at::Tensor& value);
  void SetBuffers(const NamedTensors& buffers);

 private:
  PythonEngine(const Blueprint& blueprint, const World& world, const std::string& config,
               std::shared_ptr<Settings> settings);

  FlatArray ViewPiece(const Parameter& parameter, const std::string& what);

  std::vector<std::shared_ptr<Fp8Product>> fp8_layers_;
  std::shared_ptr<Settings> settings_;
};

}  // namespace zerod::python

#endif  // ZEROD_PYTHON_BINDING_ENGINE_H_
