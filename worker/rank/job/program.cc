// zerod/program.h: the workload of a registered model.

#include "zerod/program.h"

#include <ATen/ATen.h>
#include <ATen/Context.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "core/job_spec.h"
#include "engine/check.h"
#include "engine/device/device.h"
#include "engine/device/tensor_heap.h"
#include "host/sandbox/confine.h"
#include "job/prepare/program_query.h"
#include "models/hf/export_model.h"
#include "storage/checkpoint/layout.h"
#include "worker/rank/job/training_loop.h"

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

class Program::Registered : public Workload {
 public:
  Registered(const Program& program, Job& job) : job_(job), spec_(job.spec()) {
    const uint64_t seed =
        ValueOrThrow(ParseConfig(job.config(), job.world().size())).seed.value_or(kDefaultSeed);
    ZEROD_REQUIRE(spec_.program() != nullptr,
                  "this rank program runs only the models that "
                  "it has registered, and the job's is ",
                  spec_.model_name());
    const ProgramSpec& names = *spec_.program();
    const auto open = [&](const std::string& name) {
      at::manual_seed(seed);
      return Open(Find(program.data_, name), name);
    };
    data_ = open(names.data);
    const std::string fingerprint =
        RegisteredDataFingerprint(names.data, data_.rows, data_.version);
    ZEROD_REQUIRE(spec_.data_fingerprint.empty() || spec_.data_fingerprint == fingerprint,
                  "this worker's data is ", fingerprint, ", but the job's is ",
                  spec_.data_fingerprint);
    if (!names.eval_data.empty()) eval_data_ = open(names.eval_data);
    at::manual_seed(seed);
    model_ = Find(program.models_, names.model)(job);
  }

  EngineBase& engine() override { return *model_.engine; }
  torch::nn::Module& module() override { return *model_.module; }
  int64_t CountRows(Split split) const override { return DataOf(split).rows; }
  int64_t CountTargets(Split /*split*/, int64_t /*row*/) const override { return 1; }

  Loss Forward(Split split, std::span<const int64_t> rows, uint64_t seed) override {
    constexpr int64_t kAnyRow[] = {0};
    at::manual_seed(seed);
    Batch batch = DataOf(split).read(rows.empty() ? kAnyRow : rows);
    for (at::Tensor& tensor : batch) tensor = tensor.to(job_.world().device());
    const at::Tensor mean = model_.loss(batch);
    ZEROD_REQUIRE(mean.defined() && mean.numel() == 1, "the loss of '", spec_.program()->model,
                  "' must be one number: the mean over the batch's rows");
    return {mean.reshape({}).to(at::kFloat) * std::ssize(rows), std::ssize(rows)};
  }

  absl::StatusOr<std::string> Export(bool writes, const WeightReader& read) override {
    const std::vector<ParameterSpec> specs = ListTensors(engine());
    const std::filesystem::path out = spec_.out_dir;
    return writes ? ExportTensors(specs, read, spec_.export_precision, out / "model")
                  : HashTensors(specs, read);
  }

 private:
  const Dataset& DataOf(Split split) const { return split == Split::kTrain ? data_ : eval_data_; }

  Job& job_;
  const JobSpec& spec_;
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
  return RunRank([this](Job& job) {
    Registered workload(*this, job);
    RunTrainingLoop(job, workload);
  });
}

}  // namespace zerod
