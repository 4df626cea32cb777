// zerod jobs, workers and status.

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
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
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  std::string owner;
  std::optional<int64_t> limit;
};

Row JobRow(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  const v1::Progress& progress = status.progress();
  return {{job.id(), Style::kBold},
          {job.name()},
          {status.owner()},
          {absl::StrCat(status.priority())},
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
  constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
  constexpr int64_t kNewest = 100;
  v1::ListJobsRequest filter;
  filter.set_only_active(options.active);
  filter.set_state(options.state);
  filter.set_owner(options.owner);
  const bool is_short = !options.limit && !options.json && !options.active;
  ZEROD_ASSIGN_OR_RETURN(
      std::vector<v1::Job> jobs,
      session.client.FindJobs(filter, options.limit.value_or(is_short ? kNewest : kAll)));
  const bool is_cut = is_short && std::ssize(jobs) == kNewest;
  if (is_cut) {
    filter.set_only_active(true);
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> active,
                           session.client.FindJobs(filter, kAll));
    for (const v1::Job& job : active) {
      if (job.sequence() < jobs.back().sequence()) jobs.push_back(job);
    }
  }
  if (options.json) {
    Json list = Json::array();
    for (const v1::Job& job : jobs) {
      list.push_back(JobJson(job));
      list.back().erase("ranks");  // A list does not have them.
    }
    session.Print(list);
  } else if (jobs.empty()) {
    const bool filters = options.state != v1::JOB_STATE_UNSPECIFIED || !options.owner.empty();
    session.console.Line(filters          ? "No job matches."
                         : options.active ? "No job is active."
                                          : "No job has been submitted.");
  } else {
    Page table = {Heading(
        {"ID", "NAME", "OWNER", "PRI", "STATE", "STEP", "LOSS", "WORKERS", "LEFT", "SUBMITTED"})};
    for (const v1::Job& job : jobs) table.push_back(JobRow(job));
    std::string alignment = "rllrlrrrrrl";
    // The priority and the owner show only if they tell jobs apart.
    for (const int column : {3, 2}) {
      const auto is_alike = [&](const Row& row) {
        return row[column].text == table.back()[column].text;
      };
      if (!std::all_of(table.begin() + 1, table.end(), is_alike)) continue;
      for (Row& row : table) row.erase(row.begin() + column);
      alignment.erase(column, 1);
    }
    session.console.Lines(Tabulate(table, alignment, session.console.width()));
    if (is_cut)
      session.console.Line("Older jobs that have ended are left out. --limit N lists more.");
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
  AddValue(
      app, "--state", "STATE", "List only the jobs in this state, such as running or failed",
      [&state = options.state](const std::string& text) {
        if (v1::JobState_Parse("JOB_STATE_" + absl::AsciiStrToUpper(text), &state) &&
            state != v1::JOB_STATE_UNSPECIFIED)
          return;
        throw CLI::ValidationError(
            "--state",
            "'" + text +
                "' is not queued, running, recovering, paused, succeeded, failed or cancelled");
      });
  AddText(app, "--owner", options.owner, "NAME", "List only this user's jobs");
  AddWhole(
      app, "--limit", options.limit, 1,
      "List at most N jobs (default: the newest 100 and all unfinished ones, or all with --json)");
  AddRemote(commands, "workers", "List the workers", {.json = true}, Workers);
  AddRemote(commands, "status", "Show a job and its workers", {.job_id = true, .json = true},
            ShowStatus);
}

}  // namespace zerod
