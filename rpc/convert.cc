#include "rpc/convert.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

constexpr std::array kPrecisions = {
    std::pair{Precision::kFp32, v1::PRECISION_FP32},
    std::pair{Precision::kBf16, v1::PRECISION_BF16},
    std::pair{Precision::kFp16, v1::PRECISION_FP16},
};

constexpr std::array kActions = {
    std::pair{StepDecision::Action::kApply, v1::STEP_ACTION_APPLY},
    std::pair{StepDecision::Action::kSkipOverflow, v1::STEP_ACTION_SKIP_OVERFLOW},
    std::pair{StepDecision::Action::kSkipNoTargets, v1::STEP_ACTION_SKIP_NO_TARGETS},
    std::pair{StepDecision::Action::kFail, v1::STEP_ACTION_FAIL},
};

template <typename Ours, typename Wire, size_t N>
Wire Encode(const std::array<std::pair<Ours, Wire>, N>& table, Ours value) {
  const auto found = std::ranges::find(table, value, &std::pair<Ours, Wire>::first);
  return found == table.end() ? Wire{} : found->second;
}

template <typename Ours, typename Wire, size_t N>
absl::StatusOr<Ours> Decode(const std::array<std::pair<Ours, Wire>, N>& table, Wire value,
                            std::string_view field) {
  const auto found = std::ranges::find(table, value, &std::pair<Ours, Wire>::second);
  if (found != table.end()) return found->first;
  return absl::InvalidArgumentError(
      absl::StrCat(field, " has the unknown value ", static_cast<int>(value)));
}

}  // namespace

v1::Precision ToProto(Precision precision) { return Encode(kPrecisions, precision); }

absl::StatusOr<Precision> FromProto(v1::Precision proto) {
  return Decode(kPrecisions, proto, "precision");
}

v1::Script ToProto(const ScriptSpec& script) {
  v1::Script proto;
  proto.mutable_args()->Assign(script.args.begin(), script.args.end());
  proto.set_directory(script.directory);
  proto.set_no_local_rank(script.no_local_rank);
  return proto;
}

ScriptSpec FromProto(const v1::Script& proto) {
  return {{proto.args().begin(), proto.args().end()}, proto.directory(), proto.no_local_rank()};
}

v1::JobSpec ToProto(const JobSpec& spec) {
  v1::JobSpec proto;
  if (spec.script() != nullptr) *proto.mutable_script() = ToProto(*spec.script());
  if (const BuiltInSpec* built_in = spec.built_in()) {
    proto.set_model_dir(built_in->model_dir);
    proto.set_from_scratch(built_in->from_scratch);
    proto.set_token_cache(built_in->token_cache);
    proto.set_eval_cache(built_in->eval_cache);
  }
  if (const ProgramSpec* program = spec.program()) {
    proto.set_registered_model(program->model);
    proto.set_registered_data(program->data);
  }
  proto.set_config_json(spec.config_json);
  proto.set_steps(spec.steps);
  if (spec.row_limit) proto.set_row_limit(*spec.row_limit);
  proto.set_shuffle(spec.shuffle);
  proto.set_eval_every(spec.eval_every);
  proto.set_out_dir(spec.out_dir);
  proto.set_export_precision(ToProto(spec.export_precision));
  proto.set_checkpoint_every(spec.checkpoint_every);
  proto.set_checkpoint_seconds(spec.checkpoint_seconds);
  proto.set_keep_checkpoints(spec.keep_checkpoints);
  proto.set_trace_file(spec.trace_file);
  proto.set_workers(spec.workers);
  proto.set_min_workers(spec.min_workers);
  proto.set_device(spec.device);
  proto.set_threads(spec.threads);
  const JobDescription description = DescriptionOf(spec);
  proto.mutable_description()->insert(description.begin(), description.end());
  return proto;
}

JobDescription DescriptionOf(const v1::JobSpec& proto) {
  return {proto.description().begin(), proto.description().end()};
}

bool UsesTransformers(const v1::JobSpec& proto) {
  return proto.description().contains(kTransformersKey);
}

absl::StatusOr<JobSpec> FromProto(const v1::JobSpec& proto) {
  JobSpec spec;
  if (proto.has_script()) {
    spec.workload = FromProto(proto.script());
  } else if (proto.registered_model().empty()) {
    spec.workload = BuiltInSpec{.model_dir = proto.model_dir(),
                                .from_scratch = proto.from_scratch(),
                                .token_cache = proto.token_cache(),
                                .eval_cache = proto.eval_cache()};
  } else {
    spec.workload = ProgramSpec{.model = proto.registered_model(), .data = proto.registered_data()};
  }
  spec.config_json = proto.config_json();
  spec.steps = proto.steps();
  if (proto.has_row_limit()) spec.row_limit = proto.row_limit();
  spec.shuffle = proto.shuffle();
  spec.eval_every = proto.eval_every();
  spec.out_dir = proto.out_dir();
  ZEROD_ASSIGN_OR_RETURN(spec.export_precision,
                         Decode(kPrecisions, proto.export_precision(), "export_precision"));
  spec.checkpoint_every = proto.checkpoint_every();
  spec.checkpoint_seconds = proto.checkpoint_seconds();
  spec.keep_checkpoints = proto.keep_checkpoints();
  spec.trace_file = proto.trace_file();
  spec.workers = proto.workers();
  spec.min_workers = proto.min_workers();
  spec.device = proto.device();
  spec.threads = proto.threads();
  ZEROD_RETURN_IF_ERROR(CompleteFromDescription(DescriptionOf(proto), spec));
  return spec;
}

v1::StepState ToProto(const StepState& state) {
  v1::StepState proto;
  proto.set_step(state.step);
  proto.set_applied(state.applied);
  proto.set_consecutive_skips(state.consecutive_skips);
  proto.mutable_loss_scale()->set_scale(state.loss_scale.scale);
  proto.mutable_loss_scale()->set_hysteresis(state.loss_scale.hysteresis);
  proto.mutable_loss_scale()->set_clean_steps(state.loss_scale.clean_steps);
  return proto;
}

StepState FromProto(const v1::StepState& proto) {
  return {.step = proto.step(),
          .applied = proto.applied(),
          .consecutive_skips = proto.consecutive_skips(),
          .loss_scale = {.scale = proto.loss_scale().scale(),
                         .hysteresis = proto.loss_scale().hysteresis(),
                         .clean_steps = proto.loss_scale().clean_steps()}};
}

v1::StepReport ToProto(const StepReport& report) {
  v1::StepReport proto;
  proto.set_step(report.step);
  proto.set_squared_norm(report.squared_norm.Serialize());
  if (report.fault) {
    proto.mutable_fault()->set_worker(report.fault->worker);
    proto.mutable_fault()->set_tensor(report.fault->tensor);
  }
  for (const LossPart& part : report.losses) {
    v1::LossPart* added = proto.add_losses();
    added->set_micro_batch(part.micro_batch);
    added->set_loss(part.loss);
  }
  proto.set_has_targets(report.has_targets);
  proto.set_tokens(report.tokens);
  if (report.lr) proto.set_lr(*report.lr);
  return proto;
}

absl::StatusOr<StepReport> FromProto(const v1::StepReport& proto) {
  StepReport report;
  report.step = proto.step();
  absl::StatusOr<ExactSum> norm = ExactSum::Parse(proto.squared_norm());
  if (!norm.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("squared_norm: ", norm.status().message()));
  }
  report.squared_norm = *norm;
  if (proto.has_fault()) {
    report.fault = {.worker = proto.fault().worker(), .tensor = proto.fault().tensor()};
  }
  for (const v1::LossPart& part : proto.losses()) {
    report.losses.push_back({.micro_batch = part.micro_batch(), .loss = part.loss()});
  }
  report.has_targets = proto.has_targets();
  report.tokens = proto.tokens();
  if (proto.has_lr()) report.lr = proto.lr();
  return report;
}

v1::StepDecision ToProto(const StepDecision& decision) {
  v1::StepDecision proto;
  proto.set_action(Encode(kActions, decision.action));
  proto.set_reason(decision.reason);
  proto.set_loss(decision.loss);
  proto.set_grad_norm(decision.grad_norm);
  proto.set_loss_scale(decision.loss_scale);
  proto.set_lr(decision.lr);
  proto.set_gradient_factor(decision.gradient_factor);
  proto.set_tokens(decision.tokens);
  *proto.mutable_next() = ToProto(decision.next);
  return proto;
}

absl::StatusOr<StepDecision> FromProto(const v1::StepDecision& proto) {
  StepDecision decision;
  ZEROD_ASSIGN_OR_RETURN(decision.action, Decode(kActions, proto.action(), "action"));
  decision.reason = proto.reason();
  decision.loss = proto.loss();
  decision.grad_norm = proto.grad_norm();
  decision.loss_scale = proto.loss_scale();
  decision.lr = proto.lr();
  decision.gradient_factor = proto.gradient_factor();
  decision.tokens = proto.tokens();
  decision.next = FromProto(proto.next());
  return decision;
}

}  // namespace zerod
