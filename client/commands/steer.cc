// zerod pause, resume, cancel, save, resize, set and drain.

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "client/terminal/job_view.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "rpc/job_status.h"

namespace zerod {
namespace {

struct SteerOptions : RemoteOptions {
  bool no_wait = false;
  std::optional<int> workers;
  std::optional<int> min_workers;
  std::string setting;
  std::string worker;
};

template <typename... Parts>
absl::Status Say(const SteerOptions& options, const Session& session, const Parts&... parts) {
  session.console.Line(absl::StrCat("Job ", options.job_id, " ", parts..., "."));
  return absl::OkStatus();
}

absl::Status Pause(const SteerOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(v1::JobStatus status, session.client.Pause(options.job_id));
  std::optional<v1::JobEvent> unsaved;
  if (status.state() != v1::JOB_STATE_PAUSED) {
    ZEROD_RETURN_IF_ERROR(Say(options, session, "will pause after its next step"));
    if (options.no_wait) return absl::OkStatus();
    const auto settled = [&unsaved](const v1::WatchJobResponse& news) {
      for (const v1::JobEvent& event : news.events()) {
        if (event.kind() == v1::JOB_EVENT_KIND_SAVE_FAILED) unsaved = event;
        if (event.kind() == v1::JOB_EVENT_KIND_SAVED) unsaved.reset();
      }
      return news.has_status() &&
             (news.status().state() == v1::JOB_STATE_PAUSED || !news.status().pause_wanted());
    };
    ZEROD_ASSIGN_OR_RETURN(
        status, WatchUntil(session.client, Client::Place::Now(options.job_id, status), settled));
  }
  const bool paused = status.state() == v1::JOB_STATE_PAUSED;
  if (unsaved && (paused || status.state() == v1::JOB_STATE_RUNNING)) {
    return absl::AbortedError(absl::StrCat(
        "job ", options.job_id,
        paused ? absl::StrCat(" is paused, but back at step ", status.step_state().step())
               : " did not pause, and runs on",
        ": step ", unsaved->step(), " was not saved: ", unsaved->message()));
  }
  if (paused) return Say(options, session, "is paused after step ", status.step_state().step());
  if (status.state() == v1::JOB_STATE_SUCCEEDED) return Say(options, session, "finished first");
  return absl::AbortedError(absl::StrCat("job ", options.job_id, " did not pause: its state is ",
                                         StateWord(status.state())));
}

absl::Status Resume(const SteerOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const v1::JobStatus status, session.client.Resume(options.job_id));
  return Say(options, session, "will continue after step ", status.step_state().step());
}

absl::Status Cancel(const SteerOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const v1::JobStatus status, session.client.Cancel(options.job_id));
  const int64_t saved = status.checkpoint_step();
  return Say(options, session, "is cancelled",
             saved > 0 ? absl::StrCat(". Its checkpoint of step ", saved, " stays") : "");
}

absl::Status Save(const SteerOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const v1::JobStatus before, session.client.Save(options.job_id));
  ZEROD_RETURN_IF_ERROR(Say(options, session, "will save after its next step"));
  if (options.no_wait) return absl::OkStatus();
  std::optional<v1::JobEvent> latest;
  const auto settled = [&latest](const v1::WatchJobResponse& news) {
    for (const v1::JobEvent& event : news.events()) {
      if (event.kind() == v1::JOB_EVENT_KIND_SAVED ||
          event.kind() == v1::JOB_EVENT_KIND_SAVE_FAILED) {
        latest = event;
      }
    }
    if (!news.has_status()) return false;
    const v1::JobStatus& status = news.status();
    const bool pending = status.save_wanted() || status.wanted_save_step() > 0;
    if (pending) latest.reset();
    return !pending || status.state() == v1::JOB_STATE_PAUSED;
  };
  ZEROD_RETURN_IF_ERROR(
      WatchUntil(session.client, Client::Place::Now(options.job_id, before), settled).status());
  if (!latest) {
    return absl::AbortedError(absl::StrCat("job ", options.job_id, " stopped before it saved"));
  }
  if (latest->kind() == v1::JOB_EVENT_KIND_SAVE_FAILED) {
    return absl::AbortedError(
        absl::StrCat("step ", latest->step(), " was not saved: ", latest->message()));
  }
  session.console.Line(DescribeEvent(*latest).text);
  return absl::OkStatus();
}

absl::Status Resize(const SteerOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(
      const v1::JobStatus status,
      session.client.Resize(options.job_id, *options.workers, options.min_workers.value_or(0)));
  return Say(options, session, "will continue with ", WorkerRange(status));
}

absl::Status Set(const SteerOptions& options, const Session& session) {
  std::string_view value = options.setting;
  std::optional<double> lr;
  if (!absl::ConsumePrefix(&value, "lr=")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", options.setting, "' cannot be set. Only the learning rate can: lr=X or lr=schedule"));
  }
  if (value != "schedule" &&
      (!absl::SimpleAtod(value, &lr.emplace()) || !std::isfinite(*lr) || *lr < 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("lr: '", value, "' is neither a number of at least 0 nor 'schedule'"));
  }
  ZEROD_ASSIGN_OR_RETURN(const int64_t step, session.client.SetLearningRate(options.job_id, lr));
  return Say(options, session,
             lr ? absl::StrCat("has the learning rate ", *lr) : "follows its schedule",
             " from step ", step);
}

absl::Status Drain(const SteerOptions& options, const Session& session) {
  ZEROD_RETURN_IF_ERROR(session.client.Drain(options.worker));
  session.console.Line(absl::StrCat(options.worker, " will leave at a step's boundary."));
  if (options.no_wait) return absl::OkStatus();
  const auto is_it = [&](const v1::Worker& worker) {
    return worker.id().name() == options.worker && worker.draining();
  };
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Worker> workers, session.client.ListWorkers());
    if (std::ranges::none_of(workers, is_it)) break;
    ZEROD_RETURN_IF_ERROR(session.client.Sleep(absl::Milliseconds(250)));
  }
  session.console.Line(absl::StrCat(options.worker, " has left."));
  return absl::OkStatus();
}

void AddNoWait(const Commands::Command<SteerOptions>& command) {
  command.app.add_flag("--no-wait", command.options.no_wait,
                       "Return once the request is stored, without waiting for it to take effect");
}

}  // namespace

void AddSteeringCommands(Commands& commands) {
  const RemoteFlags job{.job_id = true};
  AddNoWait(
      AddRemote(commands, "pause", "Checkpoint a job, stop it and free its workers", job, Pause));
  AddRemote(commands, "resume", "Put a paused job back in the queue", job, Resume);
  AddRemote(commands, "cancel", "End a job now, keeping its checkpoints", job, Cancel);
  AddNoWait(AddRemote(commands, "save", "Save a checkpoint of a running job", job, Save));

  const auto resize =
      AddRemote(commands, "resize", "Change a job's number of workers", job, Resize);
  AddWhole(resize.app, "N", resize.options.workers, 1, "Most workers that the job may run on")
      ->required();
  AddWhole(resize.app, "--min-workers", resize.options.min_workers, 1,
           "Fewest workers that the job may run on (default: unchanged, but at most N)");

  const auto set = AddRemote(commands, "set", "Change a job's learning rate", job, Set);
  AddText(set.app, "SETTING", set.options.setting, "",
          "lr=X for a constant learning rate, or lr=schedule to return to the schedule")
      ->required();

  const auto drain = AddRemote(commands, "drain",
                               "Remove a worker from the pool without losing a step", {}, Drain);
  AddText(drain.app, "WORKER", drain.options.worker, "",
          "The worker's name, as `zerod workers` shows it")
      ->required();
  AddNoWait(drain);
}

}  // namespace zerod
