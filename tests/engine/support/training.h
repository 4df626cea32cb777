// Small models, and two ways to train them: through the engine, and in a plain LibTorch loop.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_TRAINING_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_TRAINING_H_

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "zerod/zerod.h"

namespace zerod {

inline constexpr int64_t kWidth = 20;

struct Settings {
  int stage = 0;
  bool offload_optimizer = false;
  bool offload_param = false;
  std::string precision = R"("bf16": {"enabled": false})";
  int micro_batches = 4;
  int64_t persistence_threshold = 0;
  bool reproducible = false;
  double clipping = 0.05;
  std::string optimizer = R"({"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}})";
  std::string more;  // Top-level keys.
  int shard_size = -1;
  bool on_disk = false;  // What is offloaded.
  bool quantize = false;

  std::string Json() const;
};
std::ostream& operator<<(std::ostream& out, const Settings& settings);

inline constexpr const char* kBf16 = R"("bf16": {"enabled": true})";
inline constexpr const char* kFp16 = R"("fp16": {"enabled": true, "initial_scale_power": 8})";

// `base` at each stage, with each kind of offload that the stage has, and at stage 3 on disk.
std::vector<Settings> EveryLayout(const Settings& base = {});

// Maps [rows, kWidth] to the same shape. A model may choose its path by the micro-batch's number.
struct Model : torch::nn::Module {
  virtual at::Tensor forward(const at::Tensor& x, int64_t micro_batch) = 0;
};
using ModelMaker = std::function<std::shared_ptr<Model>()>;

// Seeds the generator, and builds the model.
template <typename M, typename... Args>
ModelMaker Maker(Args... args) {
  return [=] {
    at::manual_seed(7);
    return std::make_shared<M>(args...);
  };
}

struct Residual : torch::nn::Module {
  explicit Residual(double dropout = 0);
  at::Tensor forward(const at::Tensor& x);

  double dropout;
  torch::nn::Linear up, down;
};

// Three units between two layers of the root.
struct Stack : Model {
  explicit Stack(double dropout = 0);
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override;

  torch::nn::Linear in, out;
  std::vector<std::shared_ptr<Unit<Residual>>> blocks;
};

struct Batch {
  at::Tensor x, y;
};
Batch MakeBatch(int64_t step, int64_t micro_batch, uint64_t seed = 0);
at::Tensor Loss(const at::Tensor& output, const at::Tensor& y);

struct History {
  std::vector<double> losses;
  std::vector<double> norms;
  std::map<std::string, at::Tensor> weights;
};

using PlainOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(Model&)>;
// The default optimizer is that of Settings.
History TrainPlainly(const ModelMaker& make, const Settings& settings, int steps,
                     const PlainOptimizer& make_optimizer = nullptr);

// Forward and backward for this rank's micro-batches of a step.
void RunMicroSteps(Engine<Model>& engine, uint64_t data_seed = 0);
History Train(Engine<Model>& engine, int steps);
History Train(const World& world, const ModelMaker& make, const Settings& settings, int steps);
std::map<std::string, at::Tensor> Weights(Engine<Model>& engine);

void ExpectSame(const History& actual, const History& expected, double tolerance);

}  // namespace zerod

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_TRAINING_H_
