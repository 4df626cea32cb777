// The engine, which shards a module and trains it. docs/library.md is the guide.

#ifndef ZEROD_ENGINE_H_
#define ZEROD_ENGINE_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zerod/checkpoint.h"
#include "zerod/tensor_tree.h"
#include "zerod/unit.h"
#include "zerod/world.h"

namespace zerod {

class StateSave;
class EngineCore;
class StepAuthority;

struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  double lr_scale = 1;                 // Multiplies the learning rate.
  std::optional<double> weight_decay;  // Replaces the config's.
};

// Makes an optimizer over this rank's pieces of the parameters: flat fp32 tensors, some of them
// empty. It gets one group for each ParameterGroup, and a last one if any parameter is in none.
// The optimizer must treat each element on its own, as all but LBFGS do. Loading a checkpoint calls
// the factory once more, for a throwaway optimizer that shows what its state looks like.
using OptimizerFactory = std::function<std::unique_ptr<torch::optim::Optimizer>(
    std::vector<torch::optim::OptimizerParamGroup> groups)>;

// Fills `out`, a flat fp32 tensor on the CPU, with a parameter's elements from `offset` on.
using Initializer =
    std::function<void(const std::string& name, int64_t offset, const at::Tensor& out)>;

struct EngineOptions {
  // With neither this nor an optimizer in the config, the engine is frozen: it only runs forward.
  OptimizerFactory optimizer;
  std::vector<ParameterGroup> groups;
  // Gives the initial values in place of rank 0's module. A rank asks only for those that it owns.
  Initializer initializer;
  // From Job::coordinator(). The engine then resumes, saves and stops as the job requires. Without
  // one, the ranks decide each step among themselves.
  std::shared_ptr<StepAuthority> coordinator;
  // Step() returns while the new weights are still arriving, and each unit waits for its own. The
  // program must then read parameters only inside their units, or through the engine.
  bool overlap_gather = false;
  // In fp32, frozen parameters of two or more dimensions are held in this 16-bit type.
  // zerod::Linear widens them as it multiplies, so nothing is lost if their values came in that
  // type.
  std::optional<at::ScalarType> frozen_matrix_type;
};

struct StepResult {
  int64_t step = 0;  // From 1.
  bool skipped = false;
  std::string skip_reason;
  double loss = 0;       // Of the whole step, on all ranks.
  double grad_norm = 0;  // Before clipping.
  double lr = 0;
  double loss_scale = 1;  // The one that this step used.
};

// The bytes that an engine holds on this rank, reusable buffers included. Activations are not.
struct MemoryUse {
  int64_t device_bytes = 0;
  int64_t offloaded_bytes = 0;
  int64_t disk_bytes = 0;
};

// All of an Engine that does not depend on the module's class. Use it from one thread.
class EngineBase {
 public:
  // Collective. Takes over the module's parameters and casts them, and its floating buffers, to
  // the config's precision. `config` is DeepSpeed's JSON.
  EngineBase(std::shared_ptr<torch::nn::Module> module, const World& world, std::string_view config,
             const EngineOptions& options);
  EngineBase(EngineBase&&) noexcept;
  EngineBase& operator=(EngineBase&&) noexcept;
  // A parameter that is sharded at this point keeps no value.
  ~EngineBase();

  // Runs any code of the module as Forward() runs forward(), but casts nothing.
  template <typename Function>
  auto Run(Function&& function) {
    return root_.Run(std::forward<Function>(function));
  }

  // Collective. Ends this rank's current micro-batch. The step's loss is the mean of `loss` over
  // its micro-batches.
  void Backward(const at::Tensor& loss);
  // The same for a loss that is a sum over targets, where micro-batches differ in size. The step's
  // loss is the sum of `loss_sum`, divided by the number of targets in the whole step, on all
  // ranks. A step with no target is skipped.
  void Backward(const at::Tensor& loss_sum, int64_t step_targets);
  // Adds to the tokens that this rank reports to a coordinator for the current step.
  void CountTokens(int64_t tokens);

  // Collective. Call it after each Backward(), or only after the step's last. It does nothing and
  // returns nothing until then. Throws DivergedError.
  std::optional<StepResult> Step();

  const World& world() const;
  at::ScalarType dtype() const;
  int64_t steps() const;  // Decided so far, skipped ones too.
  int64_t skipped_steps() const;
  double loss_scale() const;  // Of the step in progress.
  MemoryUse memory() const;
  // What EngineOptions::optimizer made, for changing its options between steps. Otherwise null.
  torch::optim::Optimizer* optimizer() const;

  int64_t micro_batch_size() const;
  int64_t micro_batches_per_step() const;  // On all ranks together.
  int64_t rounds_per_step() const;         // Calls of Backward() that a step takes on each rank.
  // The number, within the step, of the micro-batch that this rank runs next. There is none in the
  // last micro-step if the micro-batches do not divide among the ranks: run any input then, and it
  // adds nothing to the loss or the gradients.
  std::optional<int64_t> micro_batch() const;

  // Collective. Unsharded fp32 copies, the same on every rank. The setters take rank 0's value.
  at::Tensor GetParameter(const at::Tensor& parameter);
  void SetParameter(const at::Tensor& parameter, const at::Tensor& value);
  // Fills `out`, a flat fp32 tensor, with the parameter's elements from `offset` on.
  void ReadParameter(const at::Tensor& parameter, int64_t offset, const at::Tensor& out);
  // Between the step's last Backward() and Step(): the gradient of the step's loss, unscaled and
  // not yet clipped. An Inf or NaN in any rank's `value` skips the step.
  at::Tensor GetGradient(const at::Tensor& parameter);
  void SetGradient(const at::Tensor& parameter, const at::Tensor& value);
  // `key` is PyTorch's: "exp_avg", "exp_avg_sq", "momentum_buffer" and so on.
  at::Tensor GetOptimizerState(const at::Tensor& parameter, std::string_view key);
  void SetOptimizerState(const at::Tensor& parameter, std::string_view key,
                         const at::Tensor& value);

  // Collective, and between steps. Every rank must see the same `dir`, which holds one engine's
  // checkpoints. Saves all that the engine holds, with rank 0's buffers, and returns the
  // checkpoint's folder. Throws SaveError.
  std::filesystem::path SaveCheckpoint(const std::filesystem::path& dir,
                                       const SaveOptions& options = {});
  // The same in parts, with training in between: StartSave() only copies the state in memory. The
  // checkpoint exists once FinishSave() has returned, which is quick if SaveIsWritten().
  void StartSave(const std::filesystem::path& dir, const SaveOptions& options = {});
  bool SaveIsWritten();
  std::filesystem::path FinishSave();
  // Collective, and between steps. Any number of ranks, stage, offload or precision loads any
  // checkpoint. It is verified first: after NoCheckpointError, DamagedCheckpointError or a
  // mismatch of names or shapes, nothing has changed.
  LoadResult LoadCheckpoint(const std::filesystem::path& dir, const LoadOptions& options = {});

  // Not part of the API.
  explicit EngineBase(std::unique_ptr<EngineCore> core);
  EngineCore& core() const { return *core_; }

 protected:
  template <typename T>
  T Cast(T value) const {
    std::vector<at::Tensor*> tensors;
    internal::FindTensors<false>(value, tensors);
    for (at::Tensor* tensor : tensors) {
      if (tensor->is_floating_point()) *tensor = tensor->to(dtype());
    }
    return value;
  }

 private:
  std::shared_ptr<torch::nn::Module> module_;
  std::unique_ptr<EngineCore> core_;
  std::unique_ptr<StateSave> save_;
  internal::UnitBase root_;
};

// Trains a module with ZeRO:
//
//   zerod::Engine engine(model, zerod::World::FromEnvironment(), config);
//   for (auto& [x, y] : batches) {
//     engine.Backward(torch::mse_loss(engine.Forward(x).to(torch::kFloat), y));
//     engine.Step();
//   }
template <typename Module>
class Engine : public EngineBase {
 public:
  Engine(const std::shared_ptr<Module>& module, const World& world, std::string_view config,
         const EngineOptions& options = {})
      : EngineBase(module, world, config, options), module_(module.get()) {}
  Engine(const torch::nn::ModuleHolder<Module>& module, const World& world, std::string_view config,
         const EngineOptions& options = {})
      : Engine(module.ptr(), world, config, options) {}

  // The module's forward(), with floating tensors cast to dtype(). Collective at stage 3.
  // Arguments are copied: pass std::ref(x) for a reference.
  template <typename... Args>
  auto Forward(Args... args) {
    return Run([&] { return module_->forward(Cast(std::move(args))...); });
  }

  Module& module() const { return *module_; }

 private:
  Module* module_;
};

// Collective, and so is its end. While it lives, `parameters` are unsharded on every rank, in the
// engine's precision: clone what you keep. After kWrite, rank 0's values become everyone's.
class GatherScope {
 public:
  enum class Access { kRead, kWrite };

  GatherScope(EngineBase& engine, const std::vector<at::Tensor>& parameters,
              Access access = Access::kRead);
  GatherScope(const GatherScope&) = delete;
  GatherScope& operator=(const GatherScope&) = delete;
  ~GatherScope() noexcept(false);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_H_
