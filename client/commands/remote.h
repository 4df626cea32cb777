// What the commands that talk to a coordinator share: their flags, the client and the exit status.

#ifndef ZEROD_CLIENT_COMMANDS_REMOTE_H_
#define ZEROD_CLIENT_COMMANDS_REMOTE_H_

#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "client/client.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "core/status_macros.h"
#include "nlohmann/json_fwd.hpp"

namespace zerod {

using Json = nlohmann::ordered_json;

// The base of each such command's options.
struct RemoteOptions {
  std::string coordinator;
  std::string credentials;
  std::optional<double> connect_timeout;
  std::string job_id;
  bool json = false;
};

struct Session {
  // On one line, in ASCII.
  void Print(const Json& value) const;

  Client& client;
  Console& console;
};

// Which of RemoteOptions' other flags a command has.
struct RemoteFlags {
  bool job_id = false;
  bool json = false;
};

void AddRemoteFlags(CLI::App& app, RemoteOptions& options, RemoteFlags flags);
// A signal interrupts the client, and ends the process once `command` has returned.
int RunRemote(const RemoteOptions& options, StopSignals& signals,
              const std::function<absl::Status(const Session&)>& command);

// `job` is an id or a name. A command asks once, since a name may come to mean another job.
absl::StatusOr<std::string> IdOf(const std::string& job, Client& client);

template <typename Options>
Commands::Command<Options> AddRemote(Commands& commands, const std::string& name,
                                     const std::string& help, RemoteFlags flags,
                                     absl::Status (*run)(const Options&, const Session&)) {
  const Commands::Command<Options> command =
      commands.Add<Options>(name, help, [run](const Options& options, StopSignals& signals) {
        return RunRemote(options, signals, [&](const Session& session) -> absl::Status {
          Options resolved = options;
          ZEROD_ASSIGN_OR_RETURN(resolved.job_id, IdOf(options.job_id, session.client));
          return run(resolved, session);
        });
      });
  AddRemoteFlags(command.app, command.options, flags);
  return command;
}

// Watches from `position` until `done` says so or the job ends, and returns the status of that
// moment.
absl::StatusOr<v1::JobStatus> WatchUntil(
    Client& client, const Client::Place& position,
    const std::function<bool(const v1::WatchJobResponse&)>& done);

// `path` as the workers are to see it: a relative one is taken from the current folder.
std::string ClusterPath(const std::string& path);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_REMOTE_H_
