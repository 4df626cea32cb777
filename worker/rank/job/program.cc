// zerod/program.h: the training loop of a registered model.

#include "zerod/program.h"

#include <ATen/ATen.h>
#include <ATen/Context.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <optional>
#include <set>

#include "core/batch_plan.h"
#include "core/job_spec.h"
#include "core/seed.h"
#include "engine/check.h"
#include "engine/device/device.h"
#include "engine/device/tensor_heap.h"
#include "host/sandbox/confine.h"
#include "job/prepare/job_description.h"
#include "job/prepare/program_query.h"
#include "models/hf/export_model.h"
#include "storage/checkpoint/layout.h"

namespace zerod {
namespace {

template <typename Value>
void Add(std::map<std::string, Value>& known, const std::string& name, Value value) {
  ZEROD_REQUIRE(IsTag(name), "cannot register '", name,
                "': use 1 to 100 letters, digits, '_', '-' and '.'");
  ZEROD_REQUIRE(known.emplace(name, std::move(value)).second, name, " is registered twice");
}

template <typename Value>
const Value& Find(const std::map<std::string, Value>& known, const std::string& name) {
  const auto found = known.find(name);
  ZEROD_REQUIRE(found != known.end(), "the worker's rank program has not registered '", name, "'");
  return found->second;
}

Dataset Open(const std::function<Dataset()>& open, const std::string& name) {
  Dataset data = open();
  ZEROD_REQUIRE(data.rows > 0, "the data '", name, "' has no rows");
  ZEROD_REQUIRE(data.read, "the data '", name, "' has no read function");
  return data;
}

}  // namespace

class Program::Loop {
 public:
  Loop(const Program& program, Job& job)
      : job_(job),
        spec_(job.spec()),
        config_(ValueOrThrow(ParseConfig(job.config(), job.world().size()))),
        seed_(config_.seed.value_or(kDefaultSeed)) {
    ZEROD_REQUIRE(!spec_.registered_model.empty(),
                  "this rank program runs only the models that "
                  "it has registered, and the job's is ",
                  spec_.model_dir);
    const auto open = [&](const std::string& name) {
      at::manual_seed(seed_);
      return Open(Find(program.data_, name), name);
    };
    data_ = open(spec_.registered_data);
    const auto entry = [this](const char* key) {
      return spec_.description.contains(key) ? spec_.description.at(key) : "";
    };
    const std::string fingerprint =
        RegisteredDataFingerprint(spec_.registered_data, data_.rows, data_.version);
    ZEROD_REQUIRE(entry("data_fingerprint").empty() || entry("data_fingerprint") == fingerprint,
                  "this worker's data is ", fingerprint, ", but the job's is ",
                  entry("data_fingerprint"));
    if (!entry(kRegisteredEvalKey).empty()) eval_data_ = open(entry(kRegisteredEvalKey));
    at::manual_seed(seed_);
    model_ = Find(program.models_, spec_.registered_model)(job);
  }

  void Run() {
    while (true) {
      const int64_t step = engine().steps();
      const bool done = step >= job_.steps();
      const bool due = done || (spec_.eval_every > 0 && step % spec_.eval_every == 0);
      if (due && eval_data_.rows > 0) Evaluate();
      if (done) break;
      TakeStep(step + 1);
    }
    WriteResult();
  }

 private:
  EngineBase& engine() const { return *model_.engine; }

  // Summed over `rows`. A rank with none must still join the collectives, and adds nothing.
  at::Tensor LossSum(const Dataset& data, const std::vector<int64_t>& rows, uint64_t seed) const {
    at::manual_seed(seed);
    Batch batch = data.read(rows.empty() ? std::vector<int64_t>{0} : rows);
    for (at::Tensor& tensor : batch) tensor = tensor.to(job_.world().device());
    const at::Tensor mean = model_.loss(batch);
    ZEROD_REQUIRE(mean.defined() && mean.numel() == 1, "the loss of '", spec_.registered_model,
                  "' must be one number: the mean over the batch's rows");
    return mean.reshape({}).to(at::kFloat) * std::ssize(rows);
  }

  void TakeStep(int64_t step) {
    const BatchPlan plan{config_.batch, data_.rows, spec_.shuffle, seed_, spec_.row_limit};
    int64_t step_rows = 0;
    for (int64_t number = 0; number < plan.shape.micro_batches; ++number) {
      step_rows += std::ssize(plan.Rows(step, number));
    }
    for (int64_t round = 0; round < engine().rounds_per_step(); ++round) {
      const std::optional<int64_t> number = engine().micro_batch();
      const std::vector<int64_t> rows = number ? plan.Rows(step, *number) : std::vector<int64_t>();
      engine().CountTokens(std::ssize(rows));
      engine().Backward(LossSum(data_, rows, DeriveSeed(seed_, "rows", {step, number.value_or(0)})),
                        step_rows);
    }
    engine().Step();
  }

  // Each batch's sum has a place of its own, so the total does not depend on the number of ranks.
  void Evaluate() {
    const at::NoGradGuard no_grad;
    // A module that was left in evaluation mode on purpose stays so.
    std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
    for (const auto& module : model_.module->modules()) {
      modes.emplace_back(module, module->is_training());
    }
    model_.module->eval();
    const World& world = job_.world();
    const int64_t size = config_.batch.rows;
    const int64_t rounds = (eval_data_.rows - 1) / (size * world.size()) + 1;
    const at::Tensor sums = at::zeros(rounds * world.size(), at::device(world.device()));
    for (int64_t batch = world.rank(); batch < sums.numel(); batch += world.size()) {
      std::vector<int64_t> rows(std::clamp<int64_t>(eval_data_.rows - batch * size, 0, size));
      std::iota(rows.begin(), rows.end(), batch * size);
      sums[batch].copy_(LossSum(eval_data_, rows, DeriveSeed(seed_, "evaluation", {batch})));
    }
    world.AllReduce(sums);
    for (const auto& [module, training] : modes) module->train(training);
    const at::Tensor all = sums.cpu();
    const std::span values(all.const_data_ptr<float>(), all.numel());
    const double total = std::accumulate(values.begin(), values.end(), 0.0);
    job_.ReportEvaluation(engine().steps(), total / static_cast<double>(eval_data_.rows),
                          eval_data_.rows);
  }

  void WriteResult() {
    // By its first name, as in a checkpoint.
    std::map<std::string, at::Tensor> tensors;
    std::vector<ParameterSpec> specs;
    std::set<const c10::TensorImpl*> seen;
    const auto parameters = model_.module->named_parameters();
    for (const auto& named : {parameters, model_.module->named_buffers()}) {
      for (const auto& item : named) {
        const at::Tensor& tensor = item.value();
        if (!tensor.is_floating_point() || !seen.insert(tensor.unsafeGetTensorImpl()).second)
          continue;
        tensors[item.key()] = tensor;
        specs.push_back({item.key(), tensor.sizes().vec()});
      }
    }
    const WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
      const at::Tensor piece = at::from_blob(out.data(), {std::ssize(out)}, at::kFloat);
      if (parameters.contains(name)) {
        engine().ReadParameter(tensors[name], offset, piece);
      } else {
        piece.copy_(tensors[name].reshape(-1).narrow(0, offset, piece.numel()));
      }
      return absl::OkStatus();
    };
    job_.RequireCurrent();
    job_.set_weights_hash(
        ValueOrThrow(job_.world().is_global_zero()
                         ? ExportTensors(specs, read, spec_.export_precision,
                                         std::filesystem::path(spec_.out_dir) / "model")
                         : HashTensors(specs, read)));
  }

  Job& job_;
  const JobSpec& spec_;
  const TrainConfig config_;
  const uint64_t seed_;
  Dataset data_;
  Dataset eval_data_;
  Started model_;
};

void Program::AddStarter(const std::string& name, std::function<Started(Job&)> start) {
  Add(models_, name, std::move(start));
}

void Program::AddData(const std::string& name, std::function<Dataset()> open) {
  Add(data_, name, std::move(open));
}

int Program::Describe(const std::vector<std::string>& data_to_open) const try {
  ZEROD_REQUIRE(!models_.empty() && !data_.empty(), "a program needs a model and data");
  Catalog catalog{.gpus = ListGpus()};
  ThrowIfError(Confine(Roots::FromEnvironment()));
  for (const auto& [name, start] : models_) catalog.models.push_back(name);
  for (const auto& [name, open] : data_) {
    catalog.data.push_back(name);
    if (std::ranges::count(data_to_open, name) == 0) continue;
    const Dataset data = Open(open, name);
    catalog.opened[name] = {data.rows, data.version};
  }
  AnswerQuery(catalog);
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

int Program::Run() const {
  if (const auto data_to_open = PendingQuery()) return Describe(*data_to_open);
  InstallTensorHeap();
  return RunRank([this](Job& job) { Loop(*this, job).Run(); });
}

}  // namespace zerod
