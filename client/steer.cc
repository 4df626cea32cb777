#include "client/steer.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <memory>

#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "client/console.h"
#include "worker/prepare/flag_types.h"
#include "core/status_macros.h"
#include "worker/agent/subprocess.h"

namespace zerod {
namespace {

// The flags, as typed. docs/cli.md describes them.
struct SteerOptions {
  std::string coordinator;
  std::string job_id;
  std::optional<int> workers;
  std::vector<std::string> roots;
  std::string name;
  std::string rank_program;
};

int WithClient(const SteerOptions& options,
               const std::function<absl::Status(Client&, Console&)>& command) {
  Console console;
  const absl::Status status = [&]() -> absl::Status {
    ZEROD_ASSIGN_OR_RETURN(const std::string token, TokenFromEnvironment());
    ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Client> client,
                           Client::Connect({.address = options.coordinator, .token = token}));
    return command(*client, console);
  }();
  if (status.ok()) return kExitDone;
  if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) {
    console.Note(absl::StrCat("cannot reach the coordinator at ", options.coordinator, ": ",
                              status.message()));
    return kExitFailed;
  }
  console.Note(status.message());
  return absl::IsAborted(status) ? kExitFailed : kExitBadInput;
}

absl::Status SaveAndWait(const std::string& job_id, Client& client, Console& console) {
  ZEROD_ASSIGN_OR_RETURN(const v1::JobStatus before, client.Save(job_id));
  console.Line(absl::StrCat("Job ", job_id, " will save after its next step."));
  std::optional<v1::JobEvent> latest;
  bool over = false;
  const absl::StatusOr<v1::JobStatus> watched = client.Watch(
      {.job_id = job_id, .after_step = before.step_state().step(), .after_event = before.events()},
      [&](const v1::WatchJobResponse& news) {
        for (const v1::JobEvent& event : news.events()) {
          if (event.kind() == v1::JOB_EVENT_KIND_SAVED ||
              event.kind() == v1::JOB_EVENT_KIND_SAVE_FAILED) {
            latest = event;
          }
        }
        if (!news.has_status()) return absl::OkStatus();
        const v1::JobStatus& status = news.status();
        const bool pending = status.save_wanted() || status.wanted_save_step() > 0;
        over = !pending || status.state() == v1::JOB_STATE_PAUSED;
        if (pending) latest.reset();
        return over ? absl::CancelledError("") : absl::OkStatus();
      });
  if (!over) ZEROD_RETURN_IF_ERROR(watched.status());
  if (!latest) return absl::AbortedError(absl::StrCat("job ", job_id, " stopped before it saved"));
  if (latest->kind() == v1::JOB_EVENT_KIND_SAVE_FAILED) {
    return absl::AbortedError(
        absl::StrCat("step ", latest->step(), " was not saved: ", latest->message()));
  }
  console.Line(absl::StrCat("Saved step ", latest->step(), " in ", latest->message()));
  return absl::OkStatus();
}

int Save(const SteerOptions& options, StopSignals&) {
  return WithClient(options, [&](Client& client, Console& console) {
    return SaveAndWait(options.job_id, client, console);
  });
}

int Resize(const SteerOptions& options, StopSignals&) {
  return WithClient(options, [&](Client& client, Console& console) -> absl::Status {
    ZEROD_RETURN_IF_ERROR(client.Resize(options.job_id, *options.workers).status());
    console.Line(absl::StrCat("Job ", options.job_id, " will go on with ",
                              Counted(*options.workers, "worker"), "."));
    return absl::OkStatus();
  });
}

int BecomeWorker(const SteerOptions& options, StopSignals&) {
  std::vector<std::string> words = {SiblingProgram("zerod-worker"), "--coordinator",
                                    options.coordinator};
  for (const std::string& root : options.roots) words.insert(words.end(), {"--root", root});
  if (!options.name.empty()) words.insert(words.end(), {"--name", options.name});
  if (!options.rank_program.empty())
    words.insert(words.end(), {"--rank-program", options.rank_program});
  std::vector<char*> argv(words.size() + 1, nullptr);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  execv(argv[0], argv.data());
  Console().Note(absl::ErrnoToStatus(errno, "cannot run " + words[0]).message());
  return kExitFailed;
}

Commands::Command<SteerOptions> AddSteering(Commands& commands, const std::string& name,
    const std::string& help, int (*run)(const SteerOptions&, StopSignals&)) {
  const auto command = commands.Add<SteerOptions>(name, help, run);
  AddText(command.app, "--coordinator", command.options.coordinator, "HOST:PORT", "Its token is in ZEROD_TOKEN")
      ->envname(kCoordinatorVariable)
      ->required();
  command.app.footer(
      "For a running `zerod train`, `. OUT/state/coordinator.env` sets both, and ZEROD_JOB.");
  return command;
}

}  // namespace

void AddSteeringCommands(Commands& commands) {
  const auto save = AddSteering(commands, "save", "Save a running job's checkpoint", Save);
  AddText(save.app, "ID", save.options.job_id, "", "The job")->required();

  const auto resize = AddSteering(commands, "resize", "Change a running job's workers", Resize);
  AddText(resize.app, "ID", resize.options.job_id, "", "The job")->required();
  AddWhole(resize.app, "N", resize.options.workers, 1, "Workers", 256)->required();

  auto [app, options] = AddSteering(commands, "worker", "Join a coordinator as a worker", BecomeWorker);
  app.add_option("--root", options.roots, "Where its jobs may read and write; repeatable")
      ->type_name("DIR")
      ->required()
      ->allow_extra_args(false);
  AddText(app, "--name", options.name, "NAME", "What messages call it (default: HOST-PID)");
  AddText(app, "--rank-program", options.rank_program, "PATH", "Run this in place of zerod-rank");
}

}  // namespace zerod
