#include "engine/zero/engine_core.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "core/seed.h"
#include "engine/check.h"
#include "engine/device/device.h"
#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/step_authority.h"

namespace zerod {
namespace {

at::ScalarType TypeOf(Precision precision) {
  if (precision == Precision::kFp32) return at::kFloat;
  return precision == Precision::kBf16 ? at::kBFloat16 : at::kHalf;
}

TrainConfig ReadConfig(std::string_view json, const World& world, bool is_fused) {
  TrainConfig config = ValueOrThrow(ParseConfig(json, world.size()));
  if (is_fused || config.zero.optimizer_path.empty()) return config;
  config.zero.optimizer_path.clear();
  if (world.is_global_zero()) {
    std::cerr << "zerod: this optimizer's state stays in host memory. Only the fused ones, such as "
                 "AdamW, can keep theirs in the nvme_path\n";
  }
  return config;
}

bool Trains(const TrainConfig& config, const EngineOptions& options) {
  // A job's config always has AdamW, if only to carry the learning rate.
  const bool only_a_rate = options.coordinator && config.optimizer &&
                           *config.optimizer == OptimizerConfig{.lr = config.optimizer->lr};
  ZEROD_REQUIRE(!config.optimizer || !options.optimizer || only_a_rate,
                "there is an optimizer in the config and another in EngineOptions: remove one");
  const bool trains = config.optimizer || options.optimizer;
  ZEROD_REQUIRE(trains || (options.groups.empty() && !options.coordinator),
                "an engine with no optimizer is frozen, and takes no groups and no coordinator");
  return trains;
}

}  // namespace

EngineCore::EngineCore(const ModelDescription& description, World world, std::string_view config,
                       const EngineOptions& options, const OptimizerMaker& maker)
    : world_(std::move(world)),
      config_(ReadConfig(config, world_, maker.make ? maker.is_fused : !options.optimizer)),
      resources_{world_.communicator(), config_.zero, TypeOf(config_.precision),
                 options.frozen_matrix_type},
      model_(resources_, description, config_, maker.make || Trains(config_, options)),
      trackers_(description.trackers),
      adopts_writes_(description.deepspeed_parameters),
      overlaps_gather_(options.overlap_gather),
      coordinator_(options.coordinator) {
  const PlainOps plain;
  resources_.streams.RequireCompute();
  if (config_.reproducible) MakeDeterministic(world_.device());
  const bool trains = maker.make || Trains(config_, options);
  ZEROD_REQUIRE(!trains || !model_.trained_buckets().empty(),
                "there is an optimizer, but no parameter of the module requires a gradient");
  ZEROD_REQUIRE(!config_.fp8.enabled || !trackers_.empty(),
                "the config has fp8.enabled, but the module has no zerod::Fp8Linear");
  ZEROD_REQUIRE(!options.frozen_matrix_type || (config_.precision == Precision::kFp32 &&
                                                (options.frozen_matrix_type == at::kBFloat16 ||
                                                 options.frozen_matrix_type == at::kHalf)),
                "frozen_matrix_type must be bf16 or fp16, and is for an engine in fp32");
  std::vector<ParameterGroup> groups = model_.AssignGroups(options);
  const std::vector<std::string> configs =
      resources_.communicator.GatherStrings("create an engine", config);
  const auto other = std::ranges::find_if(configs, [&](const auto& c) { return c != configs[0]; });
  ZEROD_REQUIRE(other == configs.end(), "ranks 0 and ", other - configs.begin(),
                " have different configs");
  using Resumes = StepAuthority::Resumes;
  const Resumes resumes = coordinator_ ? coordinator_->Enlist(config) : Resumes::kNothing;
  just_resumed_ = resumes != Resumes::kNothing;
  if (!coordinator_ && world_.is_global_zero()) {
    for (const std::string& warning : config_.warnings) std::cerr << "zerod: " << warning << '\n';
    if (config_.recompute) {
      std::cerr << "zerod: zerod.recompute is for the built-in models; call zerod::Recompute()\n";
    }
    if (config_.has_trackers && trains && !description.deepspeed_parameters) {
      std::cerr << "zerod: wandb and mlflow get metrics only from a job with a coordinator\n";
    }
  }

  model_.Load(options.initializer, /*trained=*/!just_resumed_, /*frozen=*/resumes != Resumes::kAll);
  internal::Scheduler::Options scheduling{config_.zero.prefetch, config_.cpu_checkpointing,
                                          world_.device(), &timeline(), description.units};
  if (config_.seed) scheduling.next_seed = [this] { return NextSeed(); };
  scheduler_ = std::make_shared<internal::Scheduler>(model_.unit_buckets(), std::move(scheduling));
  if (trains) {
    const std::vector<Bucket*>& buckets = model_.trained_buckets();
    reducer_ =
        std::make_shared<GradientReducer>(resources_, buckets, config_, description.frees_early);
    reducer_->Attach();
    if (maker.make) {
      optimizer_ = maker.make(resources_, buckets);
    } else if (options.optimizer) {
      optimizer_ = MakeUserOptimizer(buckets, groups, options.optimizer, config_.schedule);
    } else {
      optimizer_ = MakeFusedOptimizer(
          resources_, buckets,
          ScheduledSettings(std::move(groups), *config_.optimizer, config_.schedule));
    }
  }
  // Not before: autograd has now learnt the parameters' shapes.
  if (description.deepspeed_parameters) {
    for (Bucket& bucket : model_.buckets()) bucket.EmptyWhileSharded();
  }
  state_.emplace(world_, std::string(config), config_, model_, *scheduler_, optimizer_.get());
  if (coordinator_) coordinator_->OnCreated(*state_);
}

// The other streams may still have work for the buffers that are about to be freed.
EngineCore::~EngineCore() {
  try {
    resources_.streams.AwaitAll();
    if (overlaps_gather_ && std::uncaught_exceptions() == 0) {
      for (Bucket* bucket : model_.trained_buckets()) bucket->FinishGather();
    }
  } catch (const c10::Error& error) {
    std::cerr << "zerod: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "zerod: " << error.what() << '\n';
  }
}

void EngineCore::AdoptCoordinator(std::shared_ptr<StepAuthority> coordinator) {
  coordinator_ = std::move(coordinator);
  if (coordinator_) coordinator_->OnCreated(*state_);
}

std::optional<int64_t> EngineCore::micro_batch() const {
  const int64_t number = step_.micro_steps * world_.size() + world_.rank();
  return number < config_.batch.micro_batches ? std::optional(number) : std::nullopt;
}

// Forwards without gradients are counted apart, so that evaluating does not change the training.
uint64_t EngineCore::NextSeed() {
  const int64_t training = at::GradMode::is_enabled() ? 1 : 0;
  return DeriveSeed(*config_.seed, "forward",
                    {step_state().step, step_.micro_steps * world_.size() + world_.rank(), training,
                     step_.forwards[training]++});
}

void EngineCore::Backward(const at::Tensor& loss, std::optional<int64_t> step_targets) {
  RequireTrainable();
  ZEROD_REQUIRE(step_.micro_steps < micro_steps_per_step(), "this step has had its ",
                micro_steps_per_step(),
                " calls of Backward(): call Step(), or raise gradient_accumulation_steps");
  ZEROD_REQUIRE(step_targets.value_or(0) >= 0, "step_targets is negative");
  ZEROD_REQUIRE(step_.micro_steps == 0 || step_targets == step_.targets,
                "step_targets counts the whole step, so it must not change within one");
  const int64_t divisor = std::max<int64_t>(1, step_targets.value_or(config_.batch.micro_batches));
  RunMicroStep(loss, static_cast<double>(divisor), step_.micro_steps + 1 == micro_steps_per_step(),
               /*retain_graph=*/false);
  step_.targets = step_targets;
}

void EngineCore::RunMicroStep(const at::Tensor& loss, double divisor, bool is_last,
                              bool retain_graph) {
  ZEROD_REQUIRE(loss.defined() && loss.numel() == 1, "the loss must be one number, not of shape ",
                loss.sizes());
  ZEROD_REQUIRE(loss.requires_grad(), "the loss does not depend on any trained parameter");
  const Timeline::Span span(timeline(), Timeline::Kind::kCompute, "backward");
  BeginMicroStep(is_last, /*factor=*/1);
  std::optional<PlainOps> plain(std::in_place);
  const at::Tensor seed = at::full(loss.sizes(), step_state().loss_scale.scale / divisor,
                                   loss.options().dtype(at::kFloat))
                              .to(loss.scalar_type());
  plain.reset();  // Backward runs the user's code too.
  try {
    BackwardOnThisThread(loss, seed, retain_graph);
  } catch (const c10::Error& error) {
    // Making a view checks a storage's size before its lock, and LibTorch's words give no lead.
    ZEROD_REQUIRE(!absl::StrContains(error.msg(), "out of bounds for storage of size 0"),
                  "backward needs a weight that is sharded: a tensor left a unit without being in "
                  "its result, or this is a second derivative outside a GatherScope");
    throw;
  }
  EndMicroStep(loss, divisor);
}

void EngineCore::BeginMicroStep(bool is_last, double factor) {
  RequireTrainable();
  RequireUntouchedWeights();
  const PlainOps plain;
  just_resumed_ = false;
  step_.complete = is_last;
  reducer_->BeginMicroStep(BusyRanks(), is_last, factor);
  scheduler_->BeginBackward([this](int64_t tick) { reducer_->ReduceUsedAfter(tick); });
}

void EngineCore::EndMicroStep(const at::Tensor& loss, double divisor) {
  const PlainOps plain;
  scheduler_->EndBackward();
  reducer_->EndMicroStep();
  const bool counts = world_.rank() < BusyRanks();
  if (counts && loss.defined()) step_.losses.push_back({loss.detach().clone(), divisor});
  CollectAmax(counts);
  ++step_.micro_steps;
  std::ranges::fill(step_.forwards, 0);
}

void EngineCore::CompleteGradients() {
  if (step_.micro_steps == 0 || step_.complete) return;
  BeginMicroStep(/*is_last=*/true, /*factor=*/1);
  EndMicroStep({}, 1);
  --step_.micro_steps;
}

void EngineCore::DropGradients() {
  if (step_.micro_steps == 0) return;
  const PlainOps plain;
  resources_.streams.AwaitAll();
  reducer_->EndStep(/*overflowed=*/false);
  step_ = {};
}

// Only the config's last micro-step can be short of micro-batches.
int EngineCore::BusyRanks() const {
  const int64_t left = config_.batch.micro_batches - step_.micro_steps * world_.size();
  return left > 0 && left < world_.size() ? static_cast<int>(left) : world_.size();
}

void EngineCore::RequireTrainable() const {
  ZEROD_REQUIRE(optimizer_, "this engine is frozen, since it was given no optimizer");
  ZEROD_REQUIRE(!in_micro_step(), "this engine cannot go on: an earlier Backward() failed");
}

void EngineCore::RequireUntouchedWeights() {
  const PlainOps plain;
  for (Parameter& parameter : model_.parameters()) {
    Bucket& bucket = *parameter.bucket;
    if (!bucket.IsUntouched(parameter)) {
      state_->Reclaim();
      ZEROD_REQUIRE(
          adopts_writes_ && bucket.AdoptWrite(parameter), parameter.name,
          " was changed in place or given other data, which its shards would not see. Use ",
          adopts_writes_ ? "GatheredParameters with a modifier_rank"
                         : "SetParameter(), or a GatherScope with Access::kWrite");
    }
    ZEROD_REQUIRE(bucket.trained() || !parameter.tensor.requires_grad(), parameter.name,
                  " was frozen when the engine was created, and cannot be unfrozen. Create the "
                  "engine with it trainable, and freeze it afterwards");
  }
}

void EngineCore::ShareWeights(const Parameter& parameter, int root) {
  const at::Tensor& tensor = parameter.tensor;
  ZEROD_REQUIRE(tensor.sizes() == parameter.shape, parameter.name, " has the shape ",
                at::IntArrayRef(parameter.shape), ", and cannot be given the shape ",
                tensor.sizes());
  const at::Tensor weights =
      at::empty(parameter.shape, at::device(world_.device()).dtype(parameter.bucket->dtype()))
          .copy_(tensor);
  resources_.communicator.Broadcast("set " + parameter.name, weights.view(-1), root).Wait();
  parameter.bucket->TakeWeights(parameter, weights);
}

void EngineCore::CollectAmax(bool counts) {
  if (trackers_.empty()) return;
  std::vector<at::Tensor> parts;
  amax_lengths_.clear();
  for (MaximaTracker* tracker : trackers_) {
    parts.push_back(tracker->TakeMaxima().to(at::device(world_.device()), /*non_blocking=*/true));
    amax_lengths_.push_back(parts.back().numel());
  }
  const at::Tensor amax = at::cat(parts);
  if (!step_.amax.defined()) step_.amax = at::zeros_like(amax);
  if (counts) step_.amax = at::maximum(step_.amax, amax);
}

void EngineCore::EndTrackersStep(const at::Tensor& amax, const StepDecision& decision) {
  const bool apply = decision.action == StepDecision::Action::kApply;
  const at::Tensor on_device =
      apply && !std::ranges::all_of(trackers_, &MaximaTracker::WantsMaximaOnHost)
          ? amax.to(step_.amax.options(), /*non_blocking=*/true)
          : at::Tensor();
  int64_t next = 0;
  for (size_t i = 0; i < trackers_.size(); next += amax_lengths_[i++]) {
    const at::Tensor& all = trackers_[i]->WantsMaximaOnHost() ? amax : on_device;
    trackers_[i]->EndStep(apply ? all.narrow(0, next, amax_lengths_[i]) : at::Tensor(),
                          decision.next.loss_scale.scale / decision.loss_scale);
  }
}

std::optional<StepResult> EngineCore::Step() {
  ZEROD_REQUIRE(optimizer_, "this engine is frozen, since it was given no optimizer");
  ZEROD_REQUIRE(step_.micro_steps > 0, "Step() was called with no Backward() before it");
  if (step_.micro_steps < micro_steps_per_step()) return std::nullopt;
  return EndStep(std::nullopt);
}

StepResult EngineCore::EndStep(std::optional<double> own_lr) {
  RequireTrainable();
  ZEROD_REQUIRE(step_.micro_steps > 0, "the step has had no backward");
  ZEROD_REQUIRE(std::ranges::none_of(model_.parameters(), &Parameter::lent),
                "a step cannot end inside GatheredParameters, whose copies it would not update");
  CompleteGradients();
  RequireUntouchedWeights();
  resources_.streams.RequireCompute();
  const PlainOps plain;
  scheduler_->Settle();
  const Readings readings = ReadDevice();
  ShareUseAndAmax(readings.amax);
  StepReport report = MakeReport(readings);
  report.lr = own_lr;
  const StepDecision decision = Decide(report);

  state_->Reclaim();
  const absl::Time update_start = absl::Now();
  const bool apply = decision.action == StepDecision::Action::kApply;
  const double lr = apply ? optimizer_->Step(decision, *reducer_) : decision.lr;
  if (overlaps_gather_) {
    resources_.communicator.RequireAgreement();
  } else {
    for (Bucket* bucket : model_.trained_buckets()) bucket->AwaitWeights();
  }
  timeline().Record(Timeline::Kind::kCompute, "update", update_start);
  EndTrackersStep(readings.amax, decision);
  reducer_->EndStep(decision.action == StepDecision::Action::kSkipOverflow);
  step_ = {};
  state_->set_step_state(decision.next);
  if (decision.action == StepDecision::Action::kFail) throw DivergedError(decision.reason);
  if (coordinator_) coordinator_->OnStepEnded(*state_);
  return StepResult{.step = step_state().step,
                    .skipped = !apply,
                    .skip_reason = decision.reason,
                    .loss = decision.loss,
                    .grad_norm = decision.grad_norm,
                    .lr = lr,
                    .loss_scale = decision.loss_scale};
}

// The one place where a step makes the host wait for the device, unless its sums are offloaded.
EngineCore::Readings EngineCore::ReadDevice() {
  const Timeline::Span span(timeline(), Timeline::Kind::kCompute, "gradient norm");
  const auto fetch = [](const at::Tensor& tensor) {
    return tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/true);
  };
  Readings readings;
  for (const auto& [loss, divisor] : step_.losses) readings.losses.push_back(fetch(loss));
  if (step_.amax.defined()) readings.amax = fetch(step_.amax);
  const GradientReducer::Findings findings = reducer_->Measure();
  readings.findings = {fetch(findings.squares), fetch(findings.faults)};
  resources_.streams.AwaitOnHost(resources_.streams.Record(Stream::kCompute));
  return readings;
}

// One small collective ends every step, so ranks that are out of step find out here, and not while
// one of them waits for a coordinator.
void EngineCore::ShareUseAndAmax(const at::Tensor& amax) {
  std::vector<float> used;
  for (const Parameter& parameter : model_.parameters()) used.push_back(parameter.used ? 1 : 0);
  std::vector<at::Tensor> parts = {at::tensor(used)};
  if (amax.defined()) parts.push_back(amax);
  const std::string label =
      c10::str("end step ", step_state().step + 1,
               step_.targets ? c10::str(" of ", *step_.targets, " targets") : std::string());
  const at::Tensor shared = at::cat(parts);
  resources_.communicator.TakeMaximum(label, shared);

  int64_t next = 0;
  for (Parameter& parameter : model_.parameters()) {
    parameter.used = shared.const_data_ptr<float>()[next++] != 0;
  }
  if (amax.defined()) amax.copy_(shared.slice(0, next));
}

StepReport EngineCore::MakeReport(const Readings& readings) const {
  StepReport report{.step = step_state().step + 1};
  report.has_targets = step_.targets != 0;
  report.tokens = step_.tokens;
  // A report has the config's micro-batches, even if the caller ran fewer or more.
  for (int64_t number = world_.rank(); number < config_.batch.micro_batches;
       number += world_.size()) {
    report.losses.push_back({number, 0});
  }
  for (size_t i = 0; i < step_.losses.size() && !report.losses.empty(); ++i) {
    report.losses[std::min(i, report.losses.size() - 1)].loss +=
        readings.losses[i].item<double>() / step_.losses[i].divisor;
  }
  reducer_->Report(readings.findings, report);
  if (!step_.poisoned.empty()) {
    report.squared_norm.Add(std::numeric_limits<double>::infinity());
    report.fault = {world_.rank(), *step_.poisoned.begin()};
  }
  return report;
}

StepDecision EngineCore::Decide(const StepReport& report) {
  if (coordinator_) {
    const Timeline::Span span(timeline(), Timeline::Kind::kCoordinator, "report the step");
    return coordinator_->Decide(report);
  }
  std::vector<StepReport> reports;
  for (const std::string& bytes :
       resources_.communicator.GatherStrings("share the step's report", SerializeReport(report))) {
    reports.push_back(ValueOrThrow(ParseReport(bytes)));
  }
  return ValueOrThrow(DecideStep(config_, step_state(), reports));
}

void EngineCore::BeginWrite() {
  state_->Reclaim();
  ZEROD_REQUIRE(!just_resumed_, "this engine has resumed its job at step ", step_state().step,
                ", and setting its state now would undo that training. Give initial values only "
                "if steps() is 0");
}

void EngineCore::RequireBetweenSteps(std::string_view verb) {
  ZEROD_REQUIRE(step_.micro_steps == 0, "a checkpoint can be ", verb,
                " only between steps, and this step has had a Backward()");
  RequireUntouchedWeights();
}

const FlatArray& EngineCore::GradientSum(const Parameter& parameter) const {
  ZEROD_REQUIRE(parameter.bucket->trained(), parameter.name, " is frozen, and has no gradient");
  ZEROD_REQUIRE(step_.complete && !in_micro_step(),
                "gradients exist between a step's last Backward() and Step(); this step has had ",
                step_.micro_steps, " of its ", micro_steps_per_step());
  return reducer_->sum(*parameter.bucket);
}

Optimizer& EngineCore::OptimizerOf(const Parameter& parameter) const {
  ZEROD_REQUIRE(parameter.bucket->trained(), parameter.name,
                " is frozen, and has no optimizer state");
  return *optimizer_;
}

void EngineCore::MarkPoisoned(const Parameter& parameter, bool poisoned) {
  if (poisoned) {
    step_.poisoned.insert(parameter.name);
  } else {
    step_.poisoned.erase(parameter.name);
  }
}

}  // namespace zerod
