// A rank program with models and data of your own, which jobs choose by name:
//
//   int main() {
//     zerod::Program program;
//     program.AddModel<Net>("net", {.make = MakeNet, .loss = Loss});
//     program.AddData("images", OpenImages);
//     return program.Run();
//   }
//
//   zerod worker --rank-program PROGRAM ...
//   zerod submit --model net --data images --out DIR ...
//
// zerod runs the loop. Link zerod::job. For a loop of your own, see zerod/job.h.

#ifndef ZEROD_PROGRAM_H_
#define ZEROD_PROGRAM_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "zerod/engine.h"
#include "zerod/job.h"

namespace zerod {

// Whatever a model's loss needs of a micro-batch's rows: inputs and targets, say.
using Batch = std::vector<at::Tensor>;

struct Dataset {
  int64_t rows = 0;
  // Gets at least one row's number. Its tensors are moved to the rank's device. LibTorch's random
  // numbers in it are a function of the job's seed, the step and the micro-batch.
  std::function<Batch(std::span<const int64_t> rows)> read;
  // Change it when the content changes, and no job will resume on other rows than it began with.
  std::string version;
};

template <typename Module>
struct ModelRecipe {
  // Called after LibTorch is seeded with the job's seed. Rank 0's values count.
  std::function<std::shared_ptr<Module>(const Job&)> make;
  // The mean over the batch's rows. It runs the module by the engine's Forward() or Run().
  std::function<at::Tensor(Engine<Module>&, const Batch&)> loss;
  // Optional: parameter groups, an initializer or an optimizer.
  std::function<EngineOptions(Module&)> options;
};

class Program {
 public:
  // A name has 1 to 100 letters, digits, '_', '-' and '.'. A wrong or repeated one throws.
  template <typename Module>
  void AddModel(const std::string& name, ModelRecipe<Module> recipe) {
    AddStarter(name, [recipe = std::move(recipe)](Job& job) {
      const std::shared_ptr<Module> module = recipe.make(job);
      EngineOptions options = recipe.options ? recipe.options(*module) : EngineOptions();
      options.coordinator = job.coordinator();
      const auto engine =
          std::make_shared<Engine<Module>>(module, job.world(), job.config(), options);
      return Started{module, engine, [engine, loss = recipe.loss](const Batch& batch) {
                       return loss(*engine, batch);
                     }};
    });
  }
  // `open` is called once to prepare a job, and once in each of its ranks.
  void AddData(const std::string& name, std::function<Dataset()> open);

  // Does what the worker started this process for, and returns main()'s status. Call it before
  // starting any thread, since it confines the process to the worker's roots.
  int Run() const;

  // Not part of the API.
  struct Started {
    std::shared_ptr<torch::nn::Module> module;
    std::shared_ptr<EngineBase> engine;
    std::function<at::Tensor(const Batch&)> loss;
  };
  void AddStarter(const std::string& name, std::function<Started(Job&)> start);

 private:
  class Registered;

  int Describe(const std::vector<std::string>& data_to_open) const;

  std::map<std::string, std::function<Started(Job&)>> models_;
  std::map<std::string, std::function<Dataset()>> data_;
};

}  // namespace zerod

#endif  // ZEROD_PROGRAM_H_
