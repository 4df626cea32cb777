// A convolutional autoencoder that learns to remove noise from waves, at ZeRO stage 3.
//
//   examples/launch 2 build/cpu/bin/autoencoder

#include <torch/nn/modules/conv.h>
#include <torch/types.h>
#include <torch/utils.h>
#include <zerod/zerod.h>

#include <iostream>

namespace {

constexpr const char* kConfig = R"({
  "train_batch_size": 32,
  "train_micro_batch_size_per_gpu": 8,
  "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
  "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}
})";

torch::nn::Conv1d Conv(int64_t in, int64_t out) {
  return torch::nn::Conv1d(torch::nn::Conv1dOptions(in, out, 5).padding(2));
}

struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + second(first(x).relu()); }

  torch::nn::Conv1d first = register_module("first", Conv(16, 16));
  torch::nn::Conv1d second = register_module("second", Conv(16, 16));
};

struct Autoencoder : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const torch::Tensor code = torch::avg_pool1d(encoder->forward(in(x)), 2);
    return out(decoder->forward(code.repeat_interleave(2, -1)));
  }

  torch::nn::Conv1d in = register_module("in", Conv(1, 16));
  // Units are the only change to the model: each is gathered while it runs, and then released.
  std::shared_ptr<zerod::Unit<Block>> encoder =
      register_module("encoder", zerod::MakeUnit<Block>());
  std::shared_ptr<zerod::Unit<Block>> decoder =
      register_module("decoder", zerod::MakeUnit<Block>());
  torch::nn::Conv1d out = register_module("out", Conv(16, 1));
};

}  // namespace

int main() {
  const zerod::World world = zerod::World::FromEnvironment();
  torch::manual_seed(world.rank());  // Each rank draws its own data. Rank 0's weights count.
  zerod::Engine engine(std::make_shared<Autoencoder>(), world, kConfig);

  double loss = 0;
  while (engine.steps() < 60) {
    const int64_t rows = engine.micro_batch_size();
    const torch::Tensor phases = 7 * torch::rand({rows, 1, 1});
    const torch::Tensor clean = (torch::linspace(0, 12, 64) + phases).sin().to(world.device());
    const torch::Tensor noisy = clean + 0.3 * torch::randn_like(clean);
    engine.Backward(torch::mse_loss(engine.Forward(noisy), clean));
    if (const std::optional<zerod::StepResult> step = engine.Step()) {
      loss = step->loss;
      if (world.is_global_zero() && step->step % 10 == 0) {
        std::cout << "step " << step->step << ": loss " << loss << '\n';
      }
    }
  }
  return loss < 0.3 * 0.3 / 2 ? 0 : 1;  // It has removed more than half of the noise.
}
