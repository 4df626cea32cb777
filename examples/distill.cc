// A small student learns from a frozen teacher: two engines in one process.
//
//   examples/launch 2 build/cpu/bin/distill

#include <torch/optim/rmsprop.h>
#include <torch/types.h>
#include <torch/utils.h>
#include <zerod/zerod.h>

#include <iostream>

namespace {

// Its wide layers are cut into tiles, so that no rank ever holds one whole.
struct Teacher : torch::nn::Module {
  using Tiled = zerod::TiledLinearImpl<>;

  torch::Tensor forward(const torch::Tensor& x) {
    return 10 * down->forward(up->forward(x).tanh());
  }

  std::shared_ptr<Tiled> up = register_module(
      "up", std::make_shared<Tiled>(torch::nn::LinearOptions(32, 4096), zerod::TileSplits{1, 4}));
  std::shared_ptr<Tiled> down = register_module(
      "down", std::make_shared<Tiled>(torch::nn::LinearOptions(4096, 10), zerod::TileSplits{4, 1}));
};

struct Student : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return down(up(x).tanh()); }

  zerod::Linear up = register_module("up", zerod::Linear(32, 64));
  zerod::Linear down = register_module("down", zerod::Linear(64, 10));
};

std::shared_ptr<Teacher> BuildSharded(const zerod::World& world) {
  const zerod::ShardedScope scope(world);
  return std::make_shared<Teacher>();
}

torch::Tensor LogOdds(const torch::Tensor& logits) {
  return logits.to(torch::kFloat).log_softmax(-1);
}

}  // namespace

int main() {
  const zerod::World world = zerod::World::FromEnvironment();
  torch::manual_seed(world.rank());

  // With no optimizer, an engine is frozen and holds nothing but its share of the weights.
  zerod::Engine teacher(BuildSharded(world), world, R"({
    "bf16": {"enabled": true},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}
  })");
  zerod::Engine student(
      std::make_shared<Student>(), world,
      R"({"train_micro_batch_size_per_gpu": 64, "zero_optimization": {"stage": 2}})",
      {.optimizer = [](const auto& groups) {
        return std::make_unique<torch::optim::RMSprop>(groups, 3e-3);
      }});

  std::vector<double> losses;
  while (student.steps() < 100) {
    const torch::Tensor x = torch::randn({student.micro_batch_size(), 32}, world.device());
    const torch::Tensor wanted = LogOdds(teacher.Forward(x));
    student.Backward((wanted.exp() * (wanted - LogOdds(student.Forward(x)))).sum(-1).mean());
    losses.push_back(student.Step()->loss);
  }
  if (world.is_global_zero()) {
    std::cout << "divergence from the teacher: " << losses.front() << " at first, " << losses.back()
              << " at the end\n";
  }
  return losses.back() < losses.front() / 4 ? 0 : 1;
}
