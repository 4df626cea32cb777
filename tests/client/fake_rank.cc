// A rank with no model. Each step has the loss 1 / (3 * step) and a gradient norm of
// sqrt(workers). Two variables make it misbehave:
//
//   FAKE_STEPS   a letter for each step: the last rank's gradient is i (Inf) or n (NaN); L makes
//                the loss NaN as well; t leaves the step with no target; any other is a clean step
//   FAKE_EVENTS  RANK:STEP:ACTION,...  done before that step is reported; see Act(). Step 0 is
//                before the rank joins, and the step after the last is when model/ is written.
//                Step -N is before it leaves after step N.
//                ACTION@N is for generation N only. Two concern rank 0's save of that step: with
//                `full` it fails, and with `linger` it is published but never committed.
//
// Its one weight counts the steps that it has been through, and it checks that count at the end.

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "job/prepare/program_query.h"
#include "rpc/conventions.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/files.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {
namespace {

absl::Status Act(std::string_view action, int64_t step) {
  if (action == "quit") std::_Exit(0);
  if (action == "exit") {
    std::fputs("the last words\n", stderr);
    std::_Exit(7);
  }
  if (action == "kill") std::raise(SIGKILL);
  if (action == "freeze") std::raise(SIGSTOP);
  if (action == "nap") absl::SleepFor(absl::Milliseconds(300));
  if (action == "hold") {  // Until FAKE_RELEASE, or that path with the step after it, is a file.
    absl::FPrintF(stderr, "holding before step %d\n", step);
    const std::string release = Variable("FAKE_RELEASE");
    while (!IsFile(release) && !IsFile(absl::StrCat(release, step))) {
      absl::SleepFor(absl::Milliseconds(10));
    }
  }
  if (action == "lose-peer") return absl::UnavailableError("connection reset by peer");
  if (action == "invalid") return absl::InvalidArgumentError("a row is wrong");
  if (action == "fail") return absl::ResourceExhaustedError("out of memory");
  return absl::OkStatus();
}

std::vector<std::string> ActionsAt(int64_t step) {
  const std::string here = absl::StrCat(Variable(kRankVariable), ":", step, ":");
  const std::string events = Variable("FAKE_EVENTS");
  std::vector<std::string> actions;
  for (std::string_view event : absl::StrSplit(events, ',')) {
    absl::ConsumeSuffix(&event, "@" + Variable(kGenerationVariable));
    if (absl::ConsumePrefix(&event, here)) actions.emplace_back(event);
  }
  return actions;
}

absl::Status ActAt(int64_t step) {
  for (const std::string& action : ActionsAt(step)) ZEROD_RETURN_IF_ERROR(Act(action, step));
  return absl::OkStatus();
}

absl::StatusOr<float> Load(const RankAssignment& me) {
  float weight = 0;
  if (me.resume_from.empty() || me.rank != 0) return weight;
  ZEROD_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(me.resume_from));
  if (absl::Status read = checkpoint.ReadFloats("w", kValueSlot, 0, {&weight, 1}); !read.ok()) {
    ZEROD_RETURN_IF_ERROR(
        CheckpointRoot(me.checkpoint_root).SetAside(checkpoint.dir().filename().native()).status());
    return read;
  }
  if (checkpoint.header().step_state == me.state) return weight;
  return absl::InvalidArgumentError("the checkpoint has another state than the assignment");
}

absl::Status Save(CoordinatorLink& link, const StepState& state, float weight) {
  const RankAssignment& me = link.assignment();
  const std::vector<std::string> actions = ActionsAt(state.step);
  if (std::ranges::count(actions, "full") > 0) {
    return link.ReportSaveFailure(state.step, "the disk is full");
  }
  const CheckpointRoot root(me.checkpoint_root);
  const SaveId id{.tag = absl::StrCat("step-", state.step), .attempt = absl::StrCat(me.generation)};
  const ShardPiece piece{
      .name = "w", .slot = kValueSlot, .dtype = "F32", .bytes = AsBytes(std::span(&weight, 1))};
  ZEROD_ASSIGN_OR_RETURN(const std::string record, root.WriteShard(id, 0, {&piece, 1}));
  const CheckpointHeader header{
      .step_state = state,
      .config_json = me.job.config_json,
      .job = me.description,
      .tensors = {{.name = "w", .shape = {1}, .slots = {{kValueSlot, "F32"}}}}};
  ZEROD_RETURN_IF_ERROR(link.CheckCurrent());
  ZEROD_RETURN_IF_ERROR(root.Publish(id, header, {&record, 1}));
  absl::FPrintF(stderr, "published step %d\n", state.step);
  if (std::ranges::count(actions, "linger") > 0) pause();
  ZEROD_RETURN_IF_ERROR(link.CommitCheckpoint(state.step, root.dir() / id.tag));
  return root.Retain("step-", me.keep_checkpoints).status();
}

StepReport MakeReport(const RankAssignment& me, const BatchShape& batch, const StepState& state) {
  const std::string letters = Variable("FAKE_STEPS");
  const char letter = state.step < std::ssize(letters) ? letters[state.step] : '.';
  StepReport report{.step = state.step + 1, .has_targets = letter != 't'};
  for (int64_t i = me.rank; i < batch.micro_batches; i += me.world_size) {
    const double loss = letter == 'L' ? std::nan("") : 1 / (3 * static_cast<double>(report.step));
    report.losses.push_back({.micro_batch = i, .loss = i == 0 ? loss : 0});
    report.tokens += batch.rows;
  }
  report.squared_norm.Add(state.loss_scale.scale * state.loss_scale.scale);
  if (me.rank == me.world_size - 1 && (letter == 'i' || letter == 'n' || letter == 'L')) {
    report.squared_norm.Add(letter == 'i' ? HUGE_VAL : std::nan(""));
    report.fault = {.worker = me.rank, .tensor = "fake.weight"};
  }
  return report;
}

absl::Status Run(CoordinatorLink& link) {
  const RankAssignment& me = link.assignment();
  absl::PrintF("OMP_NUM_THREADS=%s MKL_NUM_THREADS=%s shuffle=%v export=%s\n%s\n",
               Variable("OMP_NUM_THREADS"), Variable("MKL_NUM_THREADS"), me.job.shuffle,
               PrecisionName(me.job.export_precision), me.job.config_json);
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig config, ParseConfig(me.job.config_json, me.world_size));

  ZEROD_RETURN_IF_ERROR(link.StoreSet(absl::StrCat("address/", me.rank), absl::StrCat(me.rank)));
  const int peer = (me.rank + 1) % me.world_size;
  ZEROD_ASSIGN_OR_RETURN(const std::string address, link.StoreGet(absl::StrCat("address/", peer)));
  if (address != absl::StrCat(peer)) return absl::InternalError("the peer's address is wrong");
  std::fputs("it has met its peer\n", stdout);
  std::fflush(stdout);

  ZEROD_ASSIGN_OR_RETURN(float weight, Load(me));
  for (StepState state = me.state; state.step < me.job.steps;) {
    ZEROD_RETURN_IF_ERROR(ActAt(state.step + 1));
    ZEROD_ASSIGN_OR_RETURN(const StepDecision decision,
                           link.ReportStep(MakeReport(me, config.batch, state), {}, {}));
    if (decision.action == StepDecision::Action::kFail) return absl::AbortedError("told to fail");
    state = decision.next;
    ++weight;
    if (link.instructions().save && me.rank == 0) ZEROD_RETURN_IF_ERROR(Save(link, state, weight));
    if (!link.instructions().stop) continue;
    ZEROD_RETURN_IF_ERROR(ActAt(-state.step));
    ZEROD_ASSIGN_OR_RETURN(const AfterStop after, link.Leave());
    if (after == AfterStop::kExit) return absl::OkStatus();
  }
  if (me.rank == 0) {
    if (weight != static_cast<float>(me.job.steps)) {
      return absl::InvalidArgumentError("a step was lost or done twice");
    }
    if (me.job.built_in() != nullptr && !me.job.built_in()->eval_cache.empty()) {
      ZEROD_RETURN_IF_ERROR(link.ReportEvaluation(me.job.steps, 1, 1));
    }
    std::filesystem::create_directory(me.job.out_dir + "/model");
    std::ofstream(me.job.out_dir + "/model/weights") << getpid();
  }
  ZEROD_RETURN_IF_ERROR(ActAt(me.job.steps + 1));
  return link.Finish(
      {.weights_hash = absl::StrCat("hash of rank ", me.rank), .peak_rss_bytes = 1000 + me.rank});
}

}  // namespace
}  // namespace zerod

int main() {
  if (zerod::PendingQuery()) {
    zerod::AnswerQuery({});
    return 0;
  }
  zerod::ActAt(0).IgnoreError();
  const auto link = zerod::CoordinatorLink::FromEnvironment();
  if (!link.ok()) {
    absl::FPrintF(stderr, "%s\n", link.status().message());
    return absl::IsPermissionDenied(link.status()) ? zerod::kExitDeclined : 1;
  }
  const absl::Status status = zerod::Run(**link);
  if (!status.ok()) (*link)->Fail(status).IgnoreError();
  return status.ok() ? 0 : 1;
}
