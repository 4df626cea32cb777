#include "server/monitor/page_data.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "nlohmann/json.hpp"
#include "rpc/convert.h"
#include "rpc/job_status.h"
#include "server/monitor/curves.h"

namespace zerod {
namespace {

using Json = nlohmann::json;  // It writes a number that is not finite as null.

constexpr int kNewestJobs = 100;
constexpr int kSearchedJobs = 1000;
constexpr int64_t kLogBytes = 64 << 10;
constexpr size_t kEventsAtATime = 2000;

Json Optional(bool present, double value) { return present ? Json(value) : Json(); }

template <typename Items, typename Convert>
Json ListOf(const Items& items, Convert convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

const v1::Script& ScriptOf(const v1::Job& job) {
  return job.has_request() ? job.request().script() : job.spec().script();
}

std::string ModelOf(const v1::Job& job) {
  if (!ScriptOf(job).args().empty()) return FromProto(ScriptOf(job)).name();
  return job.has_request() ? job.request().model() : job.spec().model_dir();
}

Json JobInShort(const v1::Job& job) {
  Json json;
  json["id"] = job.id();
  json["name"] = job.name();
  json["owner"] = job.status().owner();
  json["state"] = StateWord(job.status().state());
  json["step"] = job.status().step_state().step();
  json["steps"] = job.status().progress().steps();
  return json;
}

Json RankJson(const v1::RankStatus& rank) {
  Json json;
  json["worker"] = rank.worker();
  json["rank"] = rank.rank();
  json["memory"] = Optional(rank.has_usage(), rank.usage().memory_bytes());
  json["compute"] = Optional(rank.has_usage(), rank.usage().compute_seconds());
  json["wait"] = Optional(rank.has_usage(), rank.usage().wait_seconds());
  return json;
}

Json WorkerJson(const v1::Worker& worker) {
  Json json = RankJson(worker.rank());
  const v1::WorkerInfo& info = worker.info();
  json["worker"] = worker.id().name();
  json["host"] = info.host();
  json["device"] = info.device_name().empty() ? info.device() : info.device_name();
  json["job"] = worker.job_id();
  json["draining"] = worker.draining();
  json["set_aside"] = !worker.set_aside().empty();
  return json;
}

Json CheckpointJson(const v1::Checkpoint& checkpoint) {
  Json json;
  json["path"] = checkpoint.path();
  json["step"] = checkpoint.step_state().step();
  json["time"] = Optional(checkpoint.time() > 0, checkpoint.time());
  return json;
}

Json JobJson(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  const v1::Progress& progress = status.progress();
  const bool paced = progress.seconds_per_step() > 0;
  Json json = JobInShort(job);
  json["model"] = ModelOf(job);
  json["priority"] = status.priority();
  json["has_run"] = HasRun(status);
  json["reason"] = status.reason();
  json["events"] = status.events();
  json["recoveries"] = status.recoveries();
  json["skipped_steps"] = progress.skipped_steps();
  json["loss"] = Optional(progress.has_loss(), progress.loss());
  json["eval_loss"] = Optional(status.has_evaluation(), status.evaluation().loss());
  json["loss_scale"] = status.step_state().loss_scale().scale();
  json["tokens_per_second"] = Optional(paced, progress.tokens_per_second());
  json["seconds_per_step"] = Optional(paced, progress.seconds_per_step());
  json["seconds_left"] = Optional(paced, progress.seconds_left());
  json["straggler"] = status.straggler();
  json["straggler_reason"] = status.straggler_reason();
  json["ranks"] = ListOf(status.ranks(), RankJson);
  json["checkpoints"] = ListOf(job.checkpoints().kept(), CheckpointJson);
  return json;
}

// Its facts are a list of [name, text].
Json SetupJson(const v1::Job& job) {
  const v1::JobRequest& request = job.request();
  const v1::JobSpec& spec = job.spec();
  const JobSpec prepared = FromProto(spec).value_or(JobSpec());
  Json facts = Json::array();
  const auto add = [&](const char* name, const std::string& text) {
    if (!text.empty()) facts.push_back(Json::array({name, text}));
  };
  add("Script", absl::StrJoin(ScriptOf(job).args(), " "));
  if (ScriptOf(job).args().empty()) add("Model", ModelOf(job));
  add("Data", request.data());
  add("Flags", absl::StrJoin(request.flags(), " "));
  add("From checkpoint", request.from_checkpoint());
  add("Tokens", spec.token_cache());
  add("Evaluation's tokens", spec.eval_cache());
  add("Data's fingerprint", prepared.data_fingerprint);
  add("Workers", WorkerRange(job.status()));
  add("Device", spec.device());
  add("Out", OutDirOf(job));
  Json json;
  json["facts"] = std::move(facts);
  json["config"] = job.has_spec() ? spec.config_json() : request.config_json();
  return json;
}

Json EventJson(const v1::JobEvent& event) {
  Json json;
  json["number"] = event.number();
  json["kind"] = KindWord(event.kind());
  json["step"] = event.step();
  json["message"] = event.message();
  json["user"] = event.user();
  json["time"] = Optional(event.time() > 0, event.time());
  json["value"] = Optional(event.has_value(), event.value());
  return json;
}

// Each curve is a list of [step, mean, low, high].
Json CurvesJson(const Curves& curves) {
  const auto curve = [&](Spread CurvePoint::* member) {
    return ListOf(curves.points, [&](const CurvePoint& point) {
      const Spread& spread = point.*member;
      return Json::array({point.step, spread.mean, spread.low, spread.high});
    });
  };
  Json json;
  json["stride"] = curves.stride;
  json["steps_in_a_point"] = curves.steps_in_a_point;
  json["loss"] = curve(&CurvePoint::loss);
  json["lr"] = curve(&CurvePoint::lr);
  json["grad_norm"] = curve(&CurvePoint::grad_norm);
  json["tokens_per_second"] = curve(&CurvePoint::tokens_per_second);
  return json;
}

absl::StatusOr<int64_t> Count(const HttpRequest& request, const std::string& name,
                              int64_t fallback) {
  const auto found = request.query.find(name);
  if (found == request.query.end()) return fallback;
  int64_t count = 0;
  if (absl::SimpleAtoi(found->second, &count) && count >= 0) return count;
  return absl::InvalidArgumentError(absl::StrCat("'", name, "' must be a whole number, from 0"));
}

absl::StatusOr<v1::Job> AskedJob(const ClusterView& cluster, const HttpRequest& request) {
  const auto id = request.query.find("id");
  if (id == request.query.end()) return absl::InvalidArgumentError("'id' must name a job");
  v1::GetJobRequest get;
  get.set_job_id(id->second);
  ZEROD_ASSIGN_OR_RETURN(v1::GetJobResponse response, cluster.GetJob(get));
  return std::move(*response.mutable_job());
}

// Those among the newest whose id, name, owner, state or model has each of the words. Before them,
// the job of any age that the whole text addresses.
absl::StatusOr<std::vector<v1::Job>> Search(const ClusterView& cluster, const std::string& words) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, CurrentJobs(cluster, kSearchedJobs));
  v1::GetJobRequest get;
  get.set_job_id(words);
  const absl::StatusOr<v1::GetJobResponse> exact = cluster.GetJob(get);
  const std::vector<std::string_view> wanted = absl::StrSplit(words, ' ', absl::SkipEmpty());
  std::erase_if(jobs, [&](const v1::Job& job) {
    const std::string text = absl::StrCat("#", job.id(), " ", job.name(), " ", job.status().owner(),
                                          " ", StateWord(job.status().state()), " ", ModelOf(job));
    const auto has = [&](std::string_view word) { return absl::StrContainsIgnoreCase(text, word); };
    return (exact.ok() && exact->job().id() == job.id()) || !std::ranges::all_of(wanted, has);
  });
  if (exact.ok()) jobs.insert(jobs.begin(), exact->job());
  jobs.resize(std::min<size_t>(jobs.size(), kNewestJobs));
  return jobs;
}

absl::StatusOr<Json> Answer(const ClusterView& cluster, const HttpRequest& request) {
  if (request.path == "/api/cluster") {
    const auto search = request.query.find("search");
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs,
                           search == request.query.end() || search->second.empty()
                               ? CurrentJobs(cluster, kNewestJobs)
                               : Search(cluster, search->second));
    ZEROD_ASSIGN_OR_RETURN(const v1::ListWorkersResponse pool, cluster.ListWorkers());
    Json json;
    json["jobs"] = ListOf(jobs, JobInShort);
    json["workers"] = pool.workers_size();
    json["busy"] = std::ranges::count_if(
        pool.workers(), [](const v1::Worker& worker) { return !worker.job_id().empty(); });
    return json;
  }
  if (request.path == "/api/workers") {
    ZEROD_ASSIGN_OR_RETURN(const v1::ListWorkersResponse pool, cluster.ListWorkers());
    return ListOf(pool.workers(), WorkerJson);
  }
  if (request.path == "/api/job") {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, AskedJob(cluster, request));
    return JobJson(job);
  }
  if (request.path == "/api/setup") {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, AskedJob(cluster, request));
    return SetupJson(job);
  }
  if (request.path == "/api/log") {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, AskedJob(cluster, request));
    ZEROD_ASSIGN_OR_RETURN(const int64_t rank, Count(request, "rank", 0));
    v1::ReadLogRequest read;
    read.set_job_id(job.id());
    read.set_rank(static_cast<int>(std::min<int64_t>(rank, std::numeric_limits<int>::max())));
    read.set_offset(-kLogBytes);
    ZEROD_ASSIGN_OR_RETURN(const std::string text, cluster.ReadLog(read));
    return Json(text);
  }
  if (request.path == "/api/curves") {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, AskedJob(cluster, request));
    const int64_t step = job.status().step_state().step();
    ZEROD_ASSIGN_OR_RETURN(const int64_t from, Count(request, "from", 1));
    ZEROD_ASSIGN_OR_RETURN(const int64_t to, Count(request, "to", step));
    ZEROD_ASSIGN_OR_RETURN(const Curves curves,
                           ReadCurves(cluster, job.id(), from, std::min(to, step)));
    return CurvesJson(curves);
  }
  if (request.path == "/api/events") {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, AskedJob(cluster, request));
    ZEROD_ASSIGN_OR_RETURN(const int64_t after, Count(request, "after", 0));
    if (after >= job.status().events()) return Json::array();
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::JobEvent> events,
                           cluster.ReadEvents(job.id(), after, kEventsAtATime));
    return ListOf(events, EventJson);
  }
  return absl::NotFoundError("there is no such page");
}

}  // namespace

absl::StatusOr<std::string> PageData(const ClusterView& cluster, const HttpRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const Json json, Answer(cluster, request));
  // Paths and messages need not be UTF-8.
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace zerod
