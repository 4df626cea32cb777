#include "job/output/event_log.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "core/status_macros.h"

namespace zerod {

std::filesystem::path TensorBoardDir(const TensorBoardConfig& config,
                                     const std::filesystem::path& out_dir) {
  std::string name = absl::StrReplaceAll(config.job_name, {{"/", "%2F"}, {{"\0", 1}, "%00"}});
  if (name == "." || name == "..") name = absl::StrReplaceAll(name, {{".", "%2E"}});
  return out_dir / (config.output_path.empty() ? "tensorboard" : config.output_path) / name;
}

EventLog::EventLog(const TrainConfig& config, const std::filesystem::path& out_dir, int64_t step,
                   absl::Time now)
    : dir_(TensorBoardDir(config.tensorboard, out_dir)),
      samples_per_step_(config.batch.rows * config.batch.micro_batches),
      scales_loss_(config.precision == Precision::kFp16),
      start_step_(step),
      last_step_time_(now) {}

absl::Status EventLog::Open(absl::Time now) {
  if (steps_) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(steps_, EventFile::Create(dir_, start_step_ * samples_per_step_ + 1, now));
  return absl::OkStatus();
}

absl::Status EventLog::AddStep(const StepDecision& decision, absl::Time now) {
  const double seconds = absl::ToDoubleSeconds(now - std::exchange(last_step_time_, now));
  std::vector<EventFile::Scalar> scalars = {
      {"Train/Samples/lr", decision.lr},
      {"Train/Samples/step", static_cast<double>(decision.next.step)},
      {"Train/Samples/skipped_steps", static_cast<double>(decision.next.skipped())}};
  if (decision.action != StepDecision::Action::kSkipNoTargets) {
    scalars.push_back({"Train/Samples/train_loss", decision.loss});
    scalars.push_back({"Train/Samples/grad_norm", decision.grad_norm});
  }
  if (scales_loss_) scalars.push_back({"Train/Samples/loss_scale", decision.loss_scale});
  if (seconds > 0) {
    scalars.push_back(
        {"Train/Samples/tokens_per_second", static_cast<double>(decision.tokens) / seconds});
  }
  ZEROD_RETURN_IF_ERROR(Open(now));
  return steps_->Add(decision.next.step * samples_per_step_, scalars, now);
}

absl::Status EventLog::AddEvaluation(int64_t step, double loss, absl::Time now) {
  const int64_t samples = step * samples_per_step_;
  if (!evaluations_) {
    const int64_t first = std::min(samples, start_step_ * samples_per_step_ + 1);
    ZEROD_ASSIGN_OR_RETURN(evaluations_, EventFile::Create(dir_ / "eval", first, now));
  }
  return evaluations_->Add(samples, std::array{EventFile::Scalar{"Train/Samples/eval_loss", loss}},
                           now);
}

}  // namespace zerod
