// One rank of the engine on a built-in model: engine_bench DIR, under torchrun. throughput.py
// writes DIR, and describes it. The loop is zerod-rank's, with no coordinator.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <filesystem>
#include <functional>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "engine/check.h"
#include "engine/device/device.h"
#include "engine/device/tensor_heap.h"
#include "models/lm/causal_lm.h"
#include "storage/files.h"
#include "zerod/construction.h"
#include "zerod/engine.h"

namespace zerod {
namespace {

using Json = nlohmann::json;

// From element `offset` on.
at::Tensor Read(const File& file, int64_t offset, at::IntArrayRef shape, at::ScalarType type) {
  at::Tensor out = at::empty(shape, type);
  ThrowIfError(
      file.ReadAt(offset * out.element_size(), {static_cast<char*>(out.data_ptr()), out.nbytes()}));
  return out;
}

Engine<CausalLm> MakeEngine(const World& world, const Json& task, const File& weights) {
  const std::shared_ptr<CausalLm> model = [&] {
    const ShardedScope sharded(world);
    const EmptyScope empty;
    return std::make_shared<CausalLm>(ValueOrThrow(ParseModelSpec(task.at("model").dump())),
                                      ModelOptions{});
  }();
  const auto initializer = [&](const std::string& name, int64_t offset, const at::Tensor& out) {
    out.copy_(Read(weights, task.at("offsets").at(name).get<int64_t>() + offset, out.sizes(),
                   at::kBFloat16));
  };
  return {
      model, world, task.at("config").dump(), {.initializer = initializer, .overlap_gather = true}};
}

// `rows` is this rank's micro-batch.
StepResult Step(Engine<CausalLm>& engine, const at::Tensor& rows, const Examples& examples) {
  const at::Tensor targets = at::constant_pad_nd(rows.slice(1, 1), {0, 1}, -1);
  engine.Backward(engine.Forward(rows.flatten(), targets.flatten(), examples),
                  engine.world().size() * rows.size(0) * (rows.size(1) - 1));
  StepResult result = engine.Step().value_or(StepResult{.skipped = true});
  ZEROD_REQUIRE(!result.skipped, "a step was skipped: ", result.skip_reason);
  return result;
}

// As torch.profiler does, so that the two trainers' traces can be read alike.
void Profile(at::Device device, const std::filesystem::path& trace,
             const std::function<void()>& work) {
  namespace profiler = torch::autograd::profiler;
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  std::set activities = {profiler::ActivityType::CPU};
  if (device.is_cuda()) activities.insert(profiler::ActivityType::CUDA);
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  work();
  Synchronize(device);
  profiler::disableProfiler()->save(trace);
}

void Run(const std::filesystem::path& dir) {
  const Json task = Json::parse(ValueOrThrow(ReadFile(dir / "task.json")));
  const World world = World::FromEnvironment(task.at("device").get<std::string>());
  const File weights = ValueOrThrow(File::Open(dir / "weights.bin"));
  Engine<CausalLm> engine = MakeEngine(world, task, weights);
  const at::Tensor ids = Read(ValueOrThrow(File::Open(dir / "ids.bin")), 0,
                              task.at("ids_shape").get<std::vector<int64_t>>(), at::kLong);
  const std::vector<at::Tensor> laps = ids.select(2, world.rank()).unbind();
  Examples examples;
  for (int64_t row = 0; row < ids.size(3); ++row) {
    examples.lengths.insert(examples.lengths.end(), task.at("lengths").begin(),
                            task.at("lengths").end());
  }

  Json result;
  for (const at::Tensor& lap : laps) {
    const absl::Time start = absl::Now();
    for (const at::Tensor& rows : lap.unbind()) {
      const StepResult step = Step(engine, rows, examples);
      result["losses"].push_back(step.loss);
      if (step.step == 1) result["first_norm"] = step.grad_norm;
    }
    Synchronize(world.device());
    result["laps"].push_back(absl::ToDoubleSeconds(absl::Now() - start));
    if (result["laps"].size() == 1) ResetPeakMemory(world.device());
  }
  const DeviceMemory memory = MeasureMemory(world.device());
  result["allocated_bytes"] = memory.peak_allocated;
  result["reserved_bytes"] = memory.peak_reserved;
  ThrowIfError(WriteNewFile(dir / c10::str("rank-", world.rank(), ".json"), result.dump()));
  if (task.at("profile")) {
    Profile(world.device(), dir / c10::str("trace-", world.rank(), ".json"), [&] {
      for (const at::Tensor& rows : laps.back().unbind()) Step(engine, rows, examples);
    });
  }
  world.Barrier();
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) try {
  ZEROD_REQUIRE(argc == 2, "usage: engine_bench DIR. `bench/run throughput` runs it");
  zerod::InstallTensorHeap();
  zerod::Run(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
