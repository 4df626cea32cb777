#include "client/steer.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <memory>

#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "client/console.h"
#include "client/train.h"
#include "core/status_macros.h"
#include "worker/agent/subprocess.h"

namespace zerod {
namespace {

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

}  // namespace

int Save(const SteerOptions& options) {
  return WithClient(options, [&](Client& client, Console& console) {
    return SaveAndWait(options.job_id, client, console);
  });
}

int Resize(const SteerOptions& options) {
  return WithClient(options, [&](Client& client, Console& console) -> absl::Status {
    ZEROD_RETURN_IF_ERROR(client.Resize(options.job_id, *options.workers).status());
    console.Line(absl::StrCat("Job ", options.job_id, " will go on with ",
                              Counted(*options.workers, "worker"), "."));
    return absl::OkStatus();
  });
}

int BecomeWorker(const SteerOptions& options) {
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

}  // namespace zerod
