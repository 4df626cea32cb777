#include "client/commands/remote.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "host/flags/flag_types.h"
#include "nlohmann/json.hpp"

namespace zerod {
namespace {

bool IsBadInput(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
         absl::IsAlreadyExists(status) || absl::IsFailedPrecondition(status) ||
         absl::IsOutOfRange(status) || absl::IsPermissionDenied(status) ||
         absl::IsUnauthenticated(status);
}

absl::StatusOr<std::unique_ptr<Client>> Connect(const RemoteOptions& options, Console& console) {
  ZEROD_ASSIGN_OR_RETURN(const Endpoint endpoint,
                         EndpointFromEnvironment(options.coordinator, options.credentials));
  ClientOptions client;
  if (options.connect_timeout) {
    client.patience = client.watch_patience = absl::Seconds(*options.connect_timeout);
  }
  client.on_lost = [&console](const absl::Status& cause) {
    console.Note(absl::StrCat("lost the coordinator (", cause.message(), "). Waiting for it."));
  };
  return Client::Connect(endpoint, std::move(client));
}

}  // namespace

void Session::Print(const Json& value) const {
  console.Line(value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

void AddRemoteFlags(CLI::App& app, RemoteOptions& options, RemoteFlags flags) {
  if (flags.job_id) AddText(app, "ID", options.job_id, "", "The job's id or name")->required();
  if (flags.json) app.add_flag("--json", options.json, "Print JSON");
  const std::string group = "The coordinator";
  AddText(app, "--coordinator", options.coordinator, "HOST:PORT", "The coordinator's address")
      ->envname(kCoordinatorVariable)
      ->required()
      ->group(group);
  AddText(app, "--credentials", options.credentials, "DIR",
          "Your folder of credentials (default: ZEROD_CREDENTIALS)")
      ->group(group);
  AddSeconds(
      app, "--connect-timeout", options.connect_timeout,
      "How long to wait for a coordinator that is down (default: 10, or 600 while following a job)")
      ->group(group);
  app.footer("For a running `zerod train`, `. OUT/state/coordinator.env` sets all that is needed.");
}

int RunRemote(const RemoteOptions& options, StopSignals& signals,
              const std::function<absl::Status(const Session&)>& command) {
  Console console;
  const absl::StatusOr<std::unique_ptr<Client>> client = Connect(options, console);
  absl::Status status = client.status();
  if (status.ok()) {
    const StopSignals::Handler interrupt(signals, [&] {
      if (signals.urgent()) signals.Die();
      (*client)->Interrupt();
    });
    status = command({**client, console});
  }
  console.ClearStatus();
  if (signals.received() != 0) signals.Die();
  if (console.reader_left()) return kExitFailed;
  if (status.ok()) return kExitDone;
  console.Note(status.message());
  return IsBadInput(status) ? kExitBadInput : kExitFailed;
}

absl::StatusOr<std::string> IdOf(const std::string& job, Client& client) {
  if (std::ranges::all_of(job, absl::ascii_isdigit)) return job;
  ZEROD_ASSIGN_OR_RETURN(const v1::Job found, client.Get(job));
  return found.id();
}

absl::StatusOr<v1::JobStatus> WatchUntil(
    Client& client, const Client::Place& position,
    const std::function<bool(const v1::WatchJobResponse&)>& done) {
  std::optional<v1::JobStatus> then;
  absl::StatusOr<v1::JobStatus> end = client.Watch(position, [&](const v1::WatchJobResponse& news) {
    if (!done(news)) return absl::OkStatus();
    then = news.status();
    return absl::CancelledError("");
  });
  if (then) return *then;
  return end;
}

std::string ClusterPath(const std::string& path) {
  if (path.empty() || IsAbsoluteOrUrl(path)) return path;
  std::error_code error;
  const std::filesystem::path here = std::filesystem::current_path(error);
  return error ? path : (here / path).lexically_normal().native();
}

}  // namespace zerod
