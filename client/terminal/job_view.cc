#include "client/terminal/job_view.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/number_text.h"
#include "nlohmann/json.hpp"
#include "rpc/convert.h"
#include "rpc/job_status.h"

namespace zerod {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
Json If(bool known, const T& value) {
  return known ? Json(value) : Json();
}

const std::string& OutDir(const v1::Job& job) {
  return job.has_request() ? job.request().out_dir() : job.spec().out_dir();
}

std::string Position(const v1::JobStatus& status) {
  const v1::Progress& progress = status.progress();
  const int64_t step = status.step_state().step();
  std::string text =
      absl::StrCat(Bar(step, progress.steps(), 24), " step ", step, " of ", progress.steps());
  if (progress.seconds_left() > 0) {
    absl::StrAppend(&text, ", ", Clock(progress.seconds_left()), " left");
  } else if (status.start_time() > 0 && status.end_time() > 0) {
    absl::StrAppend(&text, ", in ", Clock(status.end_time() - status.start_time()));
  }
  return text;
}

std::string DescribeReplicas(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  const int64_t every = FromProto(job.spec()).value_or(JobSpec()).replicate_every;
  if (HasEnded(status.state()) || !job.has_spec() || job.spec().has_script()) return "";
  if (every == kReplicateOff) return "off";
  if (!status.replica_trouble().empty()) return "none: " + status.replica_trouble();
  const int64_t interval = every > 0 ? every : status.replica_interval();
  std::string text =
      absl::StrCat(every > 0 ? "" : "auto", every < 0 && interval > 0 ? ", now " : "",
                   interval > 0 ? "every " + Counted(interval, "step") : "");
  int64_t bytes = 0;
  for (const v1::ReplicaShard& shard : status.replica().shards()) bytes += shard.bytes();
  if (status.has_replica())
    absl::StrAppend(&text, "; ", ShortBytes(bytes), " of step ",
                    status.replica().step_state().step());
  return text;
}

Page Facts(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  const v1::Progress& progress = status.progress();
  Page facts;
  const auto add = [&facts](const char* label, std::string text, Style style = Style::kPlain) {
    if (!text.empty()) facts.push_back({{label, Style::kDim}, {std::move(text), style}});
  };
  add("job", job.name().empty() ? job.id() : absl::StrCat(job.id(), " (", job.name(), ")"),
      Style::kBold);
  add("owner", status.owner());
  if (status.priority() != 0) add("priority", absl::StrCat(status.priority()));
  Phrase state = StateName(status.state());
  if (status.state() == v1::JOB_STATE_RUNNING) {
    absl::StrAppend(&state.text, " on ", Counted(status.members_size(), "worker"));
    if (status.members_size() != status.wanted_workers()) {
      absl::StrAppend(&state.text, " of the ", status.wanted_workers(), " that it wants");
    }
    if (status.pause_wanted()) state.text += ", about to pause";
  }
  if (!status.reason().empty()) absl::StrAppend(&state.text, ": ", status.reason());
  add("state", state.text, state.style);
  if (progress.steps() > 0) {
    add("progress", Position(status));
  } else if (job.spec().has_script()) {
    add("progress", absl::StrCat("step ", status.step_state().step()));
  }
  if (progress.seconds_per_step() > 0) {
    add("speed", absl::StrFormat("%s tokens/s, %.3g s a step",
                                 ShortCount(std::llround(progress.tokens_per_second())),
                                 progress.seconds_per_step()));
  }
  if (progress.has_loss()) add("loss", absl::StrFormat("%.4f", progress.loss()), Style::kBold);
  if (status.has_evaluation()) {
    add("eval loss", absl::StrFormat("%.4f after step %d", status.evaluation().loss(),
                                     status.evaluation().step()));
  }
  if (progress.has_lr()) add("lr", absl::StrFormat("%.4g", progress.lr()));
  if (progress.has_grad_norm()) add("grad norm", absl::StrFormat("%.4g", progress.grad_norm()));
  if (status.step_state().step() > 0) {
    add("loss scale", absl::StrFormat("%.10g", status.step_state().loss_scale().scale()));
    add("skipped", Counted(progress.skipped_steps(), "step"),
        progress.skipped_steps() > 0 ? Style::kWarning : Style::kPlain);
  }
  if (status.recoveries() > 0) {
    const std::string& cause = status.fault().cause();
    add("recoveries", absl::StrCat(status.recoveries(), cause.empty() ? "" : "; last: ", cause),
        Style::kWarning);
  }
  if (status.checkpoint_step() > 0) {
    add("checkpoint", absl::StrCat("step ", status.checkpoint_step()));
  }
  add("replicas", DescribeReplicas(job));
  if (status.state() == v1::JOB_STATE_RUNNING && !job.spec().has_script())
    add("at risk", Counted(progress.steps_at_risk(), "step"));
  if (status.repeated_steps() > 0) add("repeated", Counted(status.repeated_steps(), "step"));
  if (const v1::Evaluation& best = status.result().best(); best.step() > 0) {
    add("best", absl::StrFormat("step %d, with eval loss %.4f", best.step(), best.loss()));
  }
  add("hash", status.result().weights_hash());
  add("out", OutDir(job));
  return Tabulate(facts, "ll");
}

}  // namespace

Phrase StateName(v1::JobState state) {
  Style style = Style::kWarning;
  if (state == v1::JOB_STATE_RUNNING || state == v1::JOB_STATE_SUCCEEDED) style = Style::kGood;
  if (state == v1::JOB_STATE_FAILED) style = Style::kBad;
  if (state == v1::JOB_STATE_CANCELLED) style = Style::kPlain;
  return {StateWord(state), style};
}

std::string Age(double time) {
  if (time <= 0) return "";
  return RoughTime(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()) - time) + " ago";
}

Row UsageCells(const v1::RankUsage& usage) {
  if (usage.memory_bytes() == 0 && usage.compute_seconds() == 0) return {{"-"}, {"-"}, {"-"}};
  return {{ShortBytes(usage.memory_bytes())},
          {absl::StrFormat("%.3f s", usage.compute_seconds())},
          {absl::StrFormat("%.3f s", usage.wait_seconds())}};
}

Page JobPage(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  Page page = Facts(job);
  if (status.ranks().empty()) return page;
  Page ranks = {Heading({"RANK", "WORKER", "MEMORY", "COMPUTE", "WAITING"})};
  for (const v1::RankStatus& rank : status.ranks()) {
    Row& row = ranks.emplace_back(UsageCells(rank.usage()));
    row.insert(row.begin(), {Phrase{absl::StrCat(rank.rank())}, Phrase{rank.worker()}});
    if (rank.worker() == status.straggler()) row.push_back({"<- straggler", Style::kWarning});
  }
  // Above the table, which a small window may cut short.
  if (!status.straggler_reason().empty()) {
    page.push_back({{"straggler   ", Style::kDim}, {status.straggler_reason(), Style::kWarning}});
  }
  page.emplace_back();
  for (Row& row : Tabulate(ranks, "rlrrrl")) page.push_back(std::move(row));
  return page;
}

Phrase DescribeEvent(const v1::JobEvent& event) {
  const int64_t step = event.step();
  const std::string& message = event.message();
  switch (event.kind()) {
    case v1::JOB_EVENT_KIND_STARTED:
      return {absl::StrCat("Running from step ", step + 1, " on ", message)};
    case v1::JOB_EVENT_KIND_SAVED:
      return {absl::StrCat("Saved step ", step, " in ", message)};
    case v1::JOB_EVENT_KIND_SAVE_FAILED:
      return {absl::StrCat("warning: step ", step, " was not saved: ", message), Style::kWarning};
    case v1::JOB_EVENT_KIND_WENT_BACK:
      if (message.empty()) return {};
      return {absl::StrCat(
                  message, ". Rolling back to ",
                  step > 0 ? absl::StrCat("the ", event.from_replica() ? "replica" : "checkpoint",
                                          " of step ", step)
                           : "the start",
                  "."),
              Style::kWarning};
    case v1::JOB_EVENT_KIND_RESTARTED:
      return {message + ". Starting the script again.", Style::kWarning};
    case v1::JOB_EVENT_KIND_WARNING:
    case v1::JOB_EVENT_KIND_STALLED:
      return {"warning: " + message, Style::kWarning};
    case v1::JOB_EVENT_KIND_RESIZED:
      return {
          absl::StrCat("Asked to continue with ", Counted(std::llround(event.value()), "worker"))};
    case v1::JOB_EVENT_KIND_LR_CHANGED:
      return {absl::StrCat(
          "From step ", step, " the learning rate ",
          event.has_value() ? absl::StrCat("is ", event.value()) : "follows the schedule")};
    case v1::JOB_EVENT_KIND_EVALUATED:
      return {absl::StrFormat("Evaluation after step %d: loss %.4f, perplexity %.2f", step,
                              event.value(), std::exp(event.value())),
              Style::kBold};
    case v1::JOB_EVENT_KIND_CHECKPOINT_DELETED:
      return {"Deleted " + message};
    case v1::JOB_EVENT_KIND_PAUSED:
      return {absl::StrCat("Paused after step ", step)};
    case v1::JOB_EVENT_KIND_PREEMPTED:
      return {message, Style::kWarning};
    case v1::JOB_EVENT_KIND_RESUMED:
      return {"Resumed"};
    case v1::JOB_EVENT_KIND_CANCELLED:
      return {"Cancelled"};
    case v1::JOB_EVENT_KIND_FAILED:
      return {"Failed: " + message, Style::kBad};
    case v1::JOB_EVENT_KIND_SUCCEEDED:
      return {"Succeeded", Style::kGood};
    default:
      return {message};
  }
}

Json JobJson(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  const v1::Progress& progress = status.progress();
  const bool timed = progress.seconds_per_step() > 0;
  const double scale = status.step_state().loss_scale().scale();
  Json json;
  json["id"] = job.id();
  json["name"] = job.name();
  json["owner"] = If(!status.owner().empty(), status.owner());
  json["priority"] = status.priority();
  json["state"] = StateWord(status.state());
  json["reason"] = status.reason();
  json["step"] = status.step_state().step();
  json["steps"] = If(progress.steps() > 0, progress.steps());
  json["loss"] = If(progress.has_loss(), progress.loss());
  json["eval_loss"] = If(status.has_evaluation(), status.evaluation().loss());
  json["lr"] = If(progress.has_lr(), progress.lr());
  json["grad_norm"] = If(progress.has_grad_norm(), progress.grad_norm());
  json["loss_scale"] = If(scale > 0, scale);
  json["skipped_steps"] = progress.skipped_steps();
  json["tokens_per_second"] = If(timed, progress.tokens_per_second());
  json["seconds_left"] = If(timed && progress.steps() > 0, progress.seconds_left());
  json["workers"] = status.state() == v1::JOB_STATE_RUNNING ? status.members_size() : 0;
  json["min_workers"] = status.min_workers();
  json["max_workers"] = status.wanted_workers();
  json["ranks"] = Json::array();
  for (const v1::RankStatus& rank : status.ranks()) json["ranks"].push_back(RankJson(rank));
  json["straggler"] = If(!status.straggler().empty(), status.straggler());
  json["recoveries"] = status.recoveries();
  json["checkpoint_step"] = If(status.checkpoint_step() > 0, status.checkpoint_step());
  json["replica_step"] = If(status.has_replica(), status.replica().step_state().step());
  json["steps_at_risk"] = progress.steps_at_risk();
  json["repeated_steps"] = status.repeated_steps();
  json["weights_hash"] = If(status.has_result(), status.result().weights_hash());
  json["out"] = OutDir(job);
  json["submit_time"] = If(job.submit_time() > 0, job.submit_time());
  json["start_time"] = If(status.start_time() > 0, status.start_time());
  json["end_time"] = If(status.end_time() > 0, status.end_time());
  return json;
}

Json RankJson(const v1::RankStatus& rank) {
  Json json;
  json["rank"] = rank.rank();
  json["worker"] = rank.worker();
  json["memory_bytes"] = If(rank.has_usage(), rank.usage().memory_bytes());
  json["peak_memory_bytes"] = If(rank.has_usage(), rank.usage().peak_memory_bytes());
  json["compute_seconds"] = If(rank.has_usage(), rank.usage().compute_seconds());
  json["wait_seconds"] = If(rank.has_usage(), rank.usage().wait_seconds());
  json["collective"] = If(!rank.collective_label().empty(), rank.collective_label());
  return json;
}

Json StepJson(const v1::StepRecord& record) {
  const v1::StepDecision& decision = record.decision();
  Json json;
  json["step"] = decision.next().step();
  json["loss"] = decision.loss();
  json["lr"] = decision.lr();
  json["grad_norm"] = decision.grad_norm();
  json["loss_scale"] = decision.loss_scale();
  json["skipped"] = decision.action() != v1::STEP_ACTION_APPLY;
  json["tokens"] = decision.tokens();
  json["seconds"] = record.seconds();
  json["workers"] = record.workers();
  if (record.has_eval_loss()) json["eval_loss"] = record.eval_loss();
  return json;
}

Json EventJson(const v1::JobEvent& event) {
  Json json;
  json["kind"] = KindWord(event.kind());
  json["step"] = event.step();
  json["message"] = event.message();
  json["value"] = If(event.has_value(), event.value());
  json["time"] = event.time();
  json["user"] = If(!event.user().empty(), event.user());
  return json;
}

}  // namespace zerod
