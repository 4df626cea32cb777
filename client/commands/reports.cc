// zerod jobs, workers and status.

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "client/terminal/job_view.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "nlohmann/json.hpp"

namespace zerod {
namespace {

struct JobsOptions : RemoteOptions {
  bool active = false;
  std::optional<int64_t> limit;
};

Row JobRow(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  const v1::Progress& progress = status.progress();
  return {{job.id(), Style::kBold},
          {job.name()},
          StateName(status.state()),
          {progress.steps() > 0 ? absl::StrCat(status.step_state().step(), "/", progress.steps())
           : job.spec().has_script() ? absl::StrCat(status.step_state().step())
                                     : "-"},
          {progress.has_loss() ? absl::StrFormat("%.4f", progress.loss()) : "-"},
          {status.state() == v1::JOB_STATE_RUNNING ? absl::StrCat(status.members_size()) : "-"},
          {progress.seconds_left() > 0 ? Clock(progress.seconds_left()) : "-"},
          {Age(job.submit_time())},
          {status.reason(), Style::kDim}};
}

absl::Status Jobs(const JobsOptions& options, const Session& session) {
  const int64_t most = options.limit.value_or(std::numeric_limits<int64_t>::max());
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs,
                         session.client.ListJobs(options.active, most));
  if (options.json) {
    Json list = Json::array();
    for (const v1::Job& job : jobs) {
      list.push_back(JobJson(job));
      list.back().erase("ranks");  // A list does not have them.
    }
    session.Print(list);
  } else if (jobs.empty()) {
    session.console.Line(options.active ? "No job is active." : "No job has been submitted.");
  } else {
    Page table = {Heading({"ID", "NAME", "STATE", "STEP", "LOSS", "WORKERS", "LEFT", "SUBMITTED"})};
    for (const v1::Job& job : jobs) table.push_back(JobRow(job));
    session.console.Lines(Tabulate(table, "rllrrrrrl", session.console.width()));
  }
  return absl::OkStatus();
}

Phrase WorkerState(const v1::Worker& worker) {
  if (worker.draining()) return {"draining", Style::kWarning};
  if (!worker.job_id().empty()) return {"busy", Style::kGood};
  return worker.set_aside().empty() ? Phrase{"free"} : Phrase{"set_aside", Style::kWarning};
}

Json List(const google::protobuf::RepeatedPtrField<std::string>& texts) {
  return std::vector<std::string>(texts.begin(), texts.end());
}

Json WorkerJson(const v1::Worker& worker) {
  const v1::WorkerInfo& info = worker.info();
  const bool busy = !worker.job_id().empty();
  Json json;
  json["name"] = worker.id().name();
  json["state"] = WorkerState(worker).text;
  json["reason"] = worker.set_aside();
  json["job"] = busy ? Json(worker.job_id()) : Json();
  json["rank"] = busy ? RankJson(worker.rank()) : Json();
  json["host"] = info.host();
  json["device"] = info.device();
  json["device_name"] = info.device_name();
  json["memory_bytes"] = info.memory_bytes();
  json["threads"] = info.threads();
  json["roots"] = List(info.roots());
  json["read_roots"] = List(info.read_roots());
  json["registered_models"] = List(info.registered_models());
  json["registered_data"] = List(info.registered_data());
  json["version"] = info.version();
  json["join_time"] = worker.join_time();
  return json;
}

Row WorkerRow(const v1::Worker& worker) {
  const v1::WorkerInfo& info = worker.info();
  Row row = UsageCells(worker.rank().usage());
  row.insert(row.begin(),
             {Phrase{worker.id().name(), Style::kBold}, Phrase{info.host()}, Phrase{info.device()},
              WorkerState(worker), Phrase{worker.job_id().empty() ? "-" : worker.job_id()}});
  row.push_back({info.roots().empty() ? "any" : absl::StrJoin(info.roots(), " "), Style::kDim});
  return row;
}

absl::Status Workers(const RemoteOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Worker> workers, session.client.ListWorkers());
  if (options.json) {
    Json list = Json::array();
    for (const v1::Worker& worker : workers) list.push_back(WorkerJson(worker));
    session.Print(list);
  } else if (workers.empty()) {
    session.console.Line("No worker is connected. Start one with `zerod worker`.");
  } else {
    Page table = {Heading(
        {"NAME", "HOST", "DEVICE", "STATE", "JOB", "MEMORY", "COMPUTE", "WAITING", "ROOTS"})};
    for (const v1::Worker& worker : workers) table.push_back(WorkerRow(worker));
    session.console.Lines(Tabulate(table, "llllrrrrl", session.console.width()));
    for (const v1::Worker& worker : workers) {
      if (worker.set_aside().empty()) continue;
      session.console.Line(absl::StrCat(worker.id().name(), " is set aside ", worker.set_aside()));
    }
  }
  return absl::OkStatus();
}

absl::Status ShowStatus(const RemoteOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const v1::Job job, session.client.Get(options.job_id));
  if (options.json) {
    session.Print(JobJson(job));
  } else {
    session.console.Lines(JobPage(job));
  }
  return absl::OkStatus();
}

}  // namespace

void AddReportCommands(Commands& commands) {
  auto [app, options] =
      AddRemote(commands, "jobs", "List the jobs, newest first", {.json = true}, Jobs);
  app.add_flag("--active", options.active, "List only the jobs that have not ended");
  AddWhole(app, "--limit", options.limit, 1, "List at most N jobs");
  AddRemote(commands, "workers", "List the workers", {.json = true}, Workers);
  AddRemote(commands, "status", "Show a job and its workers", {.job_id = true, .json = true},
            ShowStatus);
}

}  // namespace zerod
