// A rank program of your own: a classifier and its data, which jobs choose by name.
//
//   zerod worker --root /shared --rank-program build/cpu/bin/spirals
//   zerod submit --model classifier --data spirals --out /shared/run --epochs 20 --lr 0.01

#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/types.h>
#include <zerod/program.h>

namespace {

constexpr int64_t kArms = 3;

struct Classifier : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& points) {
    return out(torch::dropout(middle->forward(in(points).relu()).relu(), 0.05, is_training()));
  }

  torch::nn::Linear in = register_module("in", torch::nn::Linear(2, 64));
  std::shared_ptr<zerod::Unit<torch::nn::LinearImpl>> middle =
      register_module("middle", zerod::MakeUnit<torch::nn::LinearImpl>(64, 64));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(64, kArms));
};

torch::Tensor Loss(zerod::Engine<Classifier>& engine, const zerod::Batch& batch) {
  return torch::cross_entropy_loss(engine.Forward(batch[0]).to(torch::kFloat), batch[1]);
}

// An optimizer of your own. The job sets its learning rate.
zerod::EngineOptions OwnSgd(Classifier& /*module*/) {
  return {.optimizer = [](const auto& groups) {
    return std::make_unique<torch::optim::SGD>(groups, torch::optim::SGDOptions(1).momentum(0.9));
  }};
}

// Points on the arms of a spiral, with fresh noise each time they are read, and their arms.
zerod::Dataset Spirals(int64_t rows) {
  return {.rows = rows, .read = [rows](std::span<const int64_t> wanted) {
            const torch::Tensor row = torch::tensor(at::IntArrayRef(wanted.data(), wanted.size()));
            const torch::Tensor arm = row % kArms;
            const torch::Tensor radius = 0.5 + 2 * row / rows;
            const torch::Tensor angle = 1.5 * radius + arm * (2 * M_PI / kArms);
            const torch::Tensor points =
                torch::stack({radius * angle.cos(), radius * angle.sin()}, 1);
            return zerod::Batch{points + 0.05 * torch::randn_like(points), arm};
          }};
}

}  // namespace

int main() {
  zerod::Program program;
  const auto make = [](const zerod::Job&) { return std::make_shared<Classifier>(); };
  program.AddModel<Classifier>("classifier", {.make = make, .loss = Loss});
  program.AddModel<Classifier>("classifier-sgd", {.make = make, .loss = Loss, .options = OwnSgd});
  program.AddData("spirals", [] { return Spirals(300); });
  program.AddData("spirals-test", [] { return Spirals(50); });
  return program.Run();
}
