#include "tests/engine/support/training.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <filesystem>
#include <sstream>

#include "core/seed.h"
#include "tests/engine/support/ranks.h"

namespace zerod {

std::string Settings::Json() const {
  const std::string place =
      on_disk ? c10::str(R"("nvme", "nvme_path": )", std::filesystem::temp_directory_path())
              : R"("cpu")";
  const auto device = [&](bool offload) { return offload ? place : R"("none")"; };
  std::ostringstream json;
  json << std::boolalpha << "{" << precision << R"(, "train_micro_batch_size_per_gpu": 1)"
       << R"(, "train_batch_size": )" << micro_batches << R"(, "gradient_clipping": )" << clipping
       << R"(, "zerod": {"reproducible": )" << reproducible
       << (quantize ? R"(, "quantize": "nf4"})" : "}") << R"(, "zero_optimization": {"stage": )"
       << stage << R"(, "stage3_param_persistence_threshold": )" << persistence_threshold
       << R"(, "mics_shard_size": )" << shard_size << R"(, "offload_optimizer": {"device": )"
       << device(offload_optimizer) << "}"
       << R"(, "offload_param": {"device": )" << device(offload_param) << "}}";
  if (!optimizer.empty()) json << R"(, "optimizer": )" << optimizer;
  if (!more.empty()) json << ", " << more;
  return json.str() + "}";
}

std::ostream& operator<<(std::ostream& out, const Settings& settings) {
  return out << settings.Json();
}

std::vector<Settings> EveryLayout(const Settings& base) {
  std::vector<Settings> all;
  for (const int stage : {0, 1, 2, 3}) {
    for (const bool optimizer : {false, true}) {
      for (const bool param : {false, true}) {
        if ((optimizer && stage < 1) || (param && stage < 3)) continue;
        Settings& settings = all.emplace_back(base);
        settings.stage = stage;
        settings.offload_optimizer = optimizer;
        settings.offload_param = param;
      }
    }
  }
  all.emplace_back(Settings(all.back())).on_disk = true;
  return all;
}

Residual::Residual(double dropout)
    : dropout(dropout),
      up(register_module("up", torch::nn::Linear(kWidth, 33))),
      down(register_module("down", torch::nn::Linear(33, kWidth))) {}

at::Tensor Residual::forward(const at::Tensor& x) {
  return x + down(at::dropout(up(x).tanh(), dropout, is_training()));
}

Stack::Stack(double dropout)
    : in(register_module("in", torch::nn::Linear(kWidth, kWidth))),
      out(register_module("out", torch::nn::Linear(kWidth, kWidth))) {
  for (const char* name : {"a", "b", "c"}) {
    blocks.push_back(register_module(name, MakeUnit<Residual>(dropout)));
  }
}

at::Tensor Stack::forward(const at::Tensor& x, int64_t) {
  at::Tensor hidden = in(x);
  for (const auto& block : blocks) hidden = block->forward(hidden);
  return out(hidden);
}

Batch MakeBatch(int64_t step, int64_t micro_batch, uint64_t seed) {
  const at::Tensor x = at::randn(
      {3, kWidth}, at::detail::createCPUGenerator(DeriveSeed(seed, "batch", {step, micro_batch})));
  return {x, x.flip(1).sin()};
}

at::Tensor Loss(const at::Tensor& output, const at::Tensor& y) {
  return at::mse_loss(output.to(at::kFloat), y);
}

History TrainPlainly(const ModelMaker& make, const Settings& settings, int steps,
                     const PlainOptimizer& make_optimizer) {
  const std::shared_ptr<Model> model = make();
  std::vector<at::Tensor> parameters;  // A shared one is listed under each of its names.
  for (const at::Tensor& parameter : model->parameters()) {
    if (std::ranges::none_of(parameters, [&](const auto& p) { return p.is_same(parameter); })) {
      parameters.push_back(parameter);
    }
  }
  const std::unique_ptr<torch::optim::Optimizer> optimizer =
      make_optimizer ? make_optimizer(*model)
                     : std::make_unique<torch::optim::AdamW>(
                           parameters, torch::optim::AdamWOptions(0.01).weight_decay(0.1));
  History history;
  for (int step = 0; step < steps; ++step) {
    optimizer->zero_grad();
    double total = 0;
    for (int number = 0; number < settings.micro_batches; ++number) {
      const Batch batch = MakeBatch(step, number);
      const at::Tensor loss =
          Loss(model->forward(batch.x, number), batch.y) / settings.micro_batches;
      loss.backward();
      total += loss.item<double>();
    }
    history.losses.push_back(total);
    history.norms.push_back(torch::nn::utils::clip_grad_norm_(parameters, settings.clipping));
    optimizer->step();
  }
  for (const auto& item : model->named_parameters()) history.weights[item.key()] = item.value();
  return history;
}

void RunMicroSteps(Engine<Model>& engine, uint64_t data_seed) {
  for (int64_t round = 0; round < engine.rounds_per_step(); ++round) {
    const std::optional<int64_t> number = engine.micro_batch();
    const Batch batch = MakeBatch(engine.steps(), number.value_or(0), data_seed);
    // What an idle rank computes must count for nothing, whatever it is.
    const at::Tensor x = number ? batch.x : batch.x * NAN;
    engine.Backward(Loss(engine.Forward(x, number.value_or(0)), batch.y));
  }
}

History Train(Engine<Model>& engine, int steps) {
  History history;
  for (int step = 0; step < steps; ++step) {
    RunMicroSteps(engine);
    const StepResult result = engine.Step().value();
    EXPECT_FALSE(result.skipped) << result.skip_reason;
    history.losses.push_back(result.loss);
    history.norms.push_back(result.grad_norm);
  }
  history.weights = Weights(engine);
  return history;
}

History Train(const World& world, const ModelMaker& make, const Settings& settings, int steps) {
  Engine engine(make(), world, settings.Json());
  return Train(engine, steps);
}

std::map<std::string, at::Tensor> Weights(Engine<Model>& engine) {
  std::map<std::string, at::Tensor> weights;
  for (const auto& item : engine.module().named_parameters()) {
    weights[item.key()] = engine.GetParameter(item.value());
  }
  return weights;
}

void ExpectSame(const History& actual, const History& expected, double tolerance) {
  EXPECT_TRUE(Near(at::tensor(actual.losses), at::tensor(expected.losses), tolerance));
  EXPECT_TRUE(Near(at::tensor(actual.norms), at::tensor(expected.norms), tolerance));
  ASSERT_EQ(actual.weights.size(), expected.weights.size());
  for (const auto& [name, weight] : expected.weights) {
    EXPECT_TRUE(Near(actual.weights.at(name), weight, tolerance)) << name;
  }
}

}  // namespace zerod
