#include "worker/rank/job/training_loop.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/batch_plan.h"
#include "core/job_spec.h"
#include "core/seed.h"
#include "core/shard_layout.h"
#include "core/status_macros.h"
#include "engine/check.h"
#include "engine/comm/communicator.h"
#include "engine/zero/engine_core.h"
#include "storage/activity.h"
#include "worker/rank/job/job_authority.h"

namespace zerod {
namespace {

using Split = Workload::Split;

void TakeStep(Workload& workload, const BatchPlan& plan) {
  EngineBase& engine = workload.engine();
  const int64_t step = engine.steps() + 1;
  int64_t targets = 0;
  for (int64_t number = 0; number < plan.shape.micro_batches; ++number) {
    for (const int64_t row : plan.Rows(step, number))
      targets += workload.CountTargets(Split::kTrain, row);
  }
  for (int64_t micro_step = 0; micro_step < engine.rounds_per_step(); ++micro_step) {
    const std::optional<int64_t> number = engine.micro_batch();
    const Workload::Loss loss =
        workload.Forward(Split::kTrain, number ? plan.Rows(step, *number) : std::vector<int64_t>(),
                         DeriveSeed(plan.seed, "rows", {step, number.value_or(0)}));
    engine.CountTokens(loss.tokens);
    engine.Backward(loss.sum, targets);
    Activity::Count();
  }
  engine.Step();
}

// Runs each row once, without dropout, and leaves no trace in the training. Each micro-batch's sum
// has a place of its own, so the total does not depend on the number of ranks.
double Evaluate(Job& job, Workload& workload, const BatchPlan& plan) {
  const at::NoGradGuard no_gradients;
  // A module that was left in evaluation mode on purpose stays so.
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
  for (const auto& module : workload.module().modules())
    modes.emplace_back(module, module->is_training());
  workload.module().eval();

  const World& world = job.world();
  const int64_t all_rows = workload.CountRows(Split::kEval);
  const int64_t size = plan.shape.rows;
  // Every rank runs as many, since a forward may be collective. The last ones may be empty.
  const int64_t micro_batches = DivideUp(all_rows, size * world.size()) * world.size();
  const at::Tensor sums = at::zeros(micro_batches, at::device(world.device()).dtype(at::kDouble));
  for (int64_t number = world.rank(); number < micro_batches; number += world.size()) {
    std::vector<int64_t> rows(std::clamp<int64_t>(all_rows - number * size, 0, size));
    std::iota(rows.begin(), rows.end(), number * size);
    sums[number].copy_(
        workload.Forward(Split::kEval, rows, DeriveSeed(plan.seed, "evaluation", {number})).sum);
    Activity::Count();
  }
  world.AllReduce(sums);
  for (const auto& [module, training] : modes) module->train(training);

  const at::Tensor on_host = sums.cpu();
  const double* terms = on_host.const_data_ptr<double>();
  int64_t targets = 0;
  for (int64_t row = 0; row < all_rows; ++row) targets += workload.CountTargets(Split::kEval, row);
  const double loss =
      std::accumulate(terms, terms + micro_batches, 0.0) / static_cast<double>(targets);
  job.ReportEvaluation(workload.engine().steps(), loss, targets);
  return loss;
}

// Collective. What `best` has comes from there, and the rest from the engine.
WeightReader ResultReader(EngineBase& engine, const std::optional<Checkpoint>& best) {
  std::map<std::string, at::Tensor> parameters;
  std::map<std::string, at::Tensor> buffers;
  for (const Parameter& one : engine.core().model().parameters()) parameters[one.name] = one.tensor;
  for (const ModelDescription::Buffer& one : engine.core().model().buffers())
    buffers[one.name] = one.tensor;
  return [&engine, best, parameters, buffers](const std::string& name, int64_t offset,
                                              std::span<float> out) {
    if (best && best->Find(name) != nullptr) return best->ReadFloats(name, kValueSlot, offset, out);
    const at::Tensor into = at::from_blob(out.data(), {std::ssize(out)}, at::kFloat);
    if (parameters.contains(name)) {
      engine.ReadParameter(parameters.at(name), offset, into);
    } else {
      into.copy_(buffers.at(name).reshape(-1).narrow(0, offset, std::ssize(out)));
    }
    return absl::OkStatus();
  };
}

// The ranks agree before each collective read. So if one fails, as the writer may, all return its
// error, and none is left waiting.
absl::StatusOr<std::string> ExportTogether(const World& world, Workload& workload,
                                           const WeightReader& read,
                                           absl::FunctionRef<absl::Status()> store) {
  absl::Status agreed;
  const auto agree = [&](const absl::Status& own) {
    if (agreed.ok()) agreed = world.communicator().FirstError("write the result", own);
    return agreed;
  };
  absl::StatusOr<std::string> hash = workload.Export(
      world.is_global_zero(), [&](const std::string& name, int64_t offset, std::span<float> out) {
        ZEROD_RETURN_IF_ERROR(agree(absl::OkStatus()));
        return read(name, offset, out);
      });
  ZEROD_RETURN_IF_ERROR(agree(hash.ok() && world.is_global_zero() ? store() : hash.status()));
  return hash;
}

}  // namespace

void RunTrainingLoop(Job& job, Workload& workload, const std::function<void()>& between_steps) {
  const JobSpec& spec = job.spec();
  const TrainConfig config = ValueOrThrow(ParseConfig(job.config(), job.world().size()));
  const BatchPlan plan{config.batch,   workload.CountRows(Split::kTrain),
                       spec.shuffle,   config.seed.value_or(kDefaultSeed),
                       spec.row_limit, spec.data_parts};
  auto& authority = dynamic_cast<JobAuthority&>(*job.coordinator());
  authority.EnterTrainingLoop();
  while (true) {
    if (between_steps) between_steps();
    const int64_t step = workload.engine().steps();
    // After a resume, this makes up for an evaluation that the last generation did not get to.
    if (spec.EvaluatesAfter(step) && !authority.GoesOnAfter(Evaluate(job, workload, plan))) break;
    if (step >= job.steps()) break;
    TakeStep(workload, plan);
  }
  if (spec.only_evaluates) return;
  const WeightReader read = ResultReader(workload.engine(), authority.OpenBestWeights());
  job.set_weights_hash(authority.WriteResult([&] {
    return ExportTogether(job.world(), workload, read, [&] { return authority.UploadResult(); });
  }));
}

}  // namespace zerod
