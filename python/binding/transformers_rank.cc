// A rank whose model is a module of transformers. python/zerod/hf/rank.py builds and calls that.

#include <ATen/Context.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/status_macros.h"
#include "engine/device/tensor_heap.h"
#include "models/hf/base_weights.h"
#include "models/hf/transformers.h"
#include "python/binding/callbacks.h"
#include "python/binding/engine.h"
#include "worker/rank/job/training_loop.h"
#include "worker/rank/trainer/token_workload.h"

namespace zerod::python {
namespace {

class TransformersWorkload final : public TokenWorkload {
 public:
  TransformersWorkload(Job& job, const Held& start) : TokenWorkload(job) {
    at::manual_seed(config_.seed.value_or(kDefaultSeed));
    const bool resumes = authority().resumes();
    const bool with_values = job.world().is_global_zero() && (!resumes || inputs_.omits_base);
    const std::string recipe =
        RecipeOf(inputs_, inputs_.files_dir(), config_.precision, resumes).dump();
    {
      const py::gil_scoped_acquire gil;
      auto [engine, train, loss] =
          CallUser<std::tuple<std::shared_ptr<PythonEngine>, py::object, py::object>>(
              start, recipe, with_values, config_.recompute, job.world(), EngineConfig(),
              EngineCoordinator());
      engine_ = std::move(engine);
      modes_ = std::make_shared<ModeSwitch>(Hold(train));
      loss_ = Hold(loss);
    }
    RequireSameWeights({}, nullptr);
  }

  EngineBase& engine() override { return *engine_; }
  torch::nn::Module& module() override { return *modes_; }

  Loss Forward(Split split, std::span<const int64_t> rows, uint64_t /*seed*/) override {
    using Numbers = std::vector<int32_t>;
    std::vector<std::tuple<Numbers, Numbers, Numbers>> batch;
    int64_t tokens = 0;
    for (const int64_t index : rows) {
      const auto [ids, labels, starts] = DataOf(split).Row(index);
      batch.emplace_back(Numbers(ids.begin(), ids.end()), Numbers(labels.begin(), labels.end()),
                         Numbers(starts.begin(), starts.end()));
      tokens += std::ssize(ids);
    }
    return {CallUser<at::Tensor>(loss_, batch), tokens};
  }

  absl::StatusOr<std::string> Export(bool writes, const WeightReader& read) override {
    const std::vector<ParameterSpec> trained =
        ListTensors(*engine_, /*with_frozen=*/!inputs_.omits_base);
    if (!writes) return HashTensors(trained, read);
    if (inputs_.omits_base) ZEROD_RETURN_IF_ERROR(CheckBase(inputs_, {}, nullptr));
    ZEROD_ASSIGN_OR_RETURN(const auto files, FilesOfResult());
    return ExportThroughTransformers(inputs_, files, trained, read, job_.spec().export_precision,
                                     FoldersOfResult());
  }

 private:
  std::shared_ptr<PythonEngine> engine_;
  std::shared_ptr<ModeSwitch> modes_;
  Held loss_;
};

}  // namespace

void BindTransformersRank(py::module_& module) {
  module.def("run_transformers_rank", [](py::object start) {
    const Held held = Hold(std::move(start));
    const py::gil_scoped_release release;
    InstallTensorHeap();
    return RunRank([&held](Job& job) {
      TransformersWorkload workload(job, held);
      RunTrainingLoop(job, workload);
    });
  });
}

}  // namespace zerod::python
