// The front end for torch::nn::Module.

#include "zerod/engine.h"

#include <torch/nn/modules/linear.h>

#include <unordered_map>
#include <unordered_set>

#include "engine/check.h"
#include "engine/state/checkpoint_folder.h"
#include "engine/zero/engine_core.h"
#include "zerod/linear.h"

namespace zerod {
namespace {

// A module, a parameter or a buffer can be reached by several paths, and is named by the first.
class ModuleWalk {
 public:
  explicit ModuleWalk(torch::nn::Module& root) {
    description.units.emplace_back("the root unit");
    Visit(root, "", kRootUnit);
  }

  ModelDescription description;
  std::unordered_map<internal::UnitBase*, int> units;

 private:
  void Visit(torch::nn::Module& module, const std::string& path, int unit) {
    if (auto* marked = dynamic_cast<internal::UnitBase*>(&module)) {
      const std::string name = path.empty() ? "the module" : path;
      ZEROD_REQUIRE(!marked->bound(), name, " belongs to another engine");
      const auto [found, is_new] = units.emplace(marked, description.units.size());
      if (is_new) description.units.push_back(name);
      unit = found->second;
    }
    auto* tracker = dynamic_cast<MaximaTracker*>(&module);
    if (tracker != nullptr && seen_.insert(tracker).second) description.trackers.push_back(tracker);

    const std::string prefix = path.empty() ? "" : path + ".";
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      AddParameter(
          prefix + item.key(), item.value(), unit,
          module.as<LinearImpl>() != nullptr || module.as<torch::nn::LinearImpl>() != nullptr);
    }
    for (const auto& item : module.named_buffers(/*recurse=*/false)) {
      AddBuffer(prefix + item.key(), item.value(), tracker != nullptr);
    }
    for (const auto& item : module.named_children()) {
      Visit(*item.value(), prefix + item.key(), unit);
    }
  }

  void AddParameter(const std::string& name, const at::Tensor& tensor, int unit, bool is_linear) {
    ZEROD_REQUIRE(!tensor.is_complex(), name, " is complex, and only real parameters are sharded");
    if (!tensor.is_floating_point()) return AddBuffer(name, tensor, true);
    const auto [found, is_new] =
        parameters_.emplace(tensor.unsafeGetTensorImpl(), description.parameters.size());
    if (is_new)
      description.parameters.push_back(
          {.name = name, .tensor = tensor, .shape = tensor.sizes().vec(), .is_linear = is_linear});
    description.parameters[found->second].units.insert(unit);
    if (!is_new) description.parameters[found->second].aliases.push_back(name);
  }

  void AddBuffer(const std::string& name, const at::Tensor& tensor, bool keeps_type) {
    if (seen_.insert(tensor.unsafeGetTensorImpl()).second) {
      description.buffers.push_back({name, tensor, keeps_type});
    }
  }

  std::unordered_map<const c10::TensorImpl*, size_t> parameters_;
  std::unordered_set<const void*> seen_;
};

}  // namespace

EngineBase::EngineBase(std::shared_ptr<torch::nn::Module> module, const World& world,
                       std::string_view config, const EngineOptions& options)
    : module_(std::move(module)) {
  ZEROD_REQUIRE(module_, "the engine's module is null");
  const ModuleWalk walk(*module_);
  core_ = std::make_unique<EngineCore>(walk.description, world, config, options);
  root_.Bind(core_->scheduler(), kRootUnit);
  for (const auto& [unit, index] : walk.units) unit->Bind(core_->scheduler(), index);
}

EngineBase::EngineBase(std::unique_ptr<EngineCore> core) : core_(std::move(core)) {}
EngineBase::EngineBase(EngineBase&&) noexcept = default;
EngineBase& EngineBase::operator=(EngineBase&&) noexcept = default;
EngineBase::~EngineBase() = default;

void EngineBase::Backward(const at::Tensor& loss) { core_->Backward(loss, std::nullopt); }

void EngineBase::Backward(const at::Tensor& loss_sum, int64_t step_targets) {
  core_->Backward(loss_sum, step_targets);
}

void EngineBase::CountTokens(int64_t tokens) { core_->CountTokens(tokens); }
std::optional<StepResult> EngineBase::Step() { return core_->Step(); }

std::filesystem::path EngineBase::SaveCheckpoint(const std::filesystem::path& dir,
                                                 const SaveOptions& options) {
  SaveOptions direct = options;
  direct.max_copy_bytes = 0;
  StartSave(dir, direct);
  return FinishSave();
}

void EngineBase::StartSave(const std::filesystem::path& dir, const SaveOptions& options) {
  ZEROD_REQUIRE(!save_, "a save is under way: call FinishSave() first");
  core_->RequireBetweenSteps("saved");
  save_ = core_->state().StartSave(
      CheckpointSink(dir, options.tag.empty() ? c10::str("step-", steps()) : options.tag),
      {.user_state = options.user_state, .max_copy_bytes = options.max_copy_bytes});
  core_->state().Reclaim();
}

bool EngineBase::SaveIsWritten() {
  ZEROD_REQUIRE(save_, "no save is under way: call StartSave() first");
  return save_->Written();
}

std::filesystem::path EngineBase::FinishSave() {
  ZEROD_REQUIRE(save_, "no save is under way: call StartSave() first");
  return std::exchange(save_, nullptr)->Commit();
}

LoadResult EngineBase::LoadCheckpoint(const std::filesystem::path& dir,
                                      const LoadOptions& options) {
  ZEROD_REQUIRE(options.weights_only || !core_->has_coordinator(),
                "a coordinator keeps this engine's step, so it can load weights only");
  core_->BeginWrite();
  core_->RequireBetweenSteps("loaded");
  OpenedCheckpoint opened = OpenCheckpoint(world().communicator(), dir, options.tag);
  LoadResult result = core_->state().Load(*opened.source, options);
  result.tag = std::move(opened.tag);
  result.damaged = std::move(opened.damaged);
  return result;
}

const World& EngineBase::world() const { return core_->world(); }
at::ScalarType EngineBase::dtype() const { return core_->resources().dtype; }
int64_t EngineBase::steps() const { return core_->step_state().step; }
int64_t EngineBase::skipped_steps() const { return core_->step_state().skipped(); }
double EngineBase::loss_scale() const { return core_->step_state().loss_scale.scale; }

MemoryUse EngineBase::memory() const {
  const Resources& resources = core_->resources();
  return {resources.device.bytes() + resources.outgoing.bytes(), resources.host.bytes(),
          resources.disk ? resources.disk->traffic().reserved : 0};
}

torch::optim::Optimizer* EngineBase::optimizer() const {
  return core_->optimizer() == nullptr ? nullptr : core_->optimizer()->users();
}

int64_t EngineBase::micro_batch_size() const { return core_->config().batch.rows; }
int64_t EngineBase::micro_batches_per_step() const { return core_->config().batch.micro_batches; }
int64_t EngineBase::rounds_per_step() const { return core_->micro_steps_per_step(); }
std::optional<int64_t> EngineBase::micro_batch() const { return core_->micro_batch(); }

}  // namespace zerod
