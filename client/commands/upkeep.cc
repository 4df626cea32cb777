// zerod users, delete and backup.

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "client/commands/secret_folder.h"
#include "client/terminal/job_view.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "host/flags/flag_types.h"
#include "nlohmann/json.hpp"
#include "rpc/job_status.h"
#include "storage/files.h"
#include "storage/job_store/job_store.h"

namespace zerod {
namespace {

struct UsersOptions : RemoteOptions {
  std::string action = "list";
  std::string name;
  std::string role;
  std::string out;
};

struct DeleteOptions : RemoteOptions {
  std::vector<std::string> jobs;
  bool files = false;
};

struct BackupOptions : RemoteOptions {
  std::string dir;
};

const std::map<std::string, v1::UserRole>& Roles() {
  static const auto& roles =
      *new std::map<std::string, v1::UserRole>{{"viewer", v1::USER_ROLE_VIEWER},
                                               {"operator", v1::USER_ROLE_OPERATOR},
                                               {"administrator", v1::USER_ROLE_ADMINISTRATOR},
                                               {"admin", v1::USER_ROLE_ADMINISTRATOR}};
  return roles;
}

absl::Status AddUser(const UsersOptions& options, const Session& session) {
  const v1::UserRole role = Roles().at(options.role.empty() ? "operator" : options.role);
  if (options.out.empty()) {
    ZEROD_ASSIGN_OR_RETURN(const std::string token, session.client.AddUser(options.name, role));
    options.json
        ? session.Print({{"name", options.name}, {"role", RoleWord(role)}, {"token", token}})
        : session.console.Line(token);
    return absl::OkStatus();
  }
  const std::filesystem::path own =
      options.credentials.empty() ? Variable(kCredentialsVariable) : options.credentials;
  const auto fill = [&](const std::filesystem::path& dir) -> absl::Status {
    if (!own.empty() && IsFile(own / kCaFile))
      ZEROD_RETURN_IF_ERROR(CopyToNewFile(own / kCaFile, dir / kCaFile));
    ZEROD_ASSIGN_OR_RETURN(const std::string token, session.client.AddUser(options.name, role));
    return WriteNewFile(dir / kTokenFile, token + "\n");
  };
  ZEROD_RETURN_IF_ERROR(WriteSecretFolder(options.out, fill));
  options.json
      ? session.Print({{"name", options.name}, {"role", RoleWord(role)}, {"path", options.out}})
      : session.console.Line(absl::StrCat("Added the ", RoleWord(role), " ", options.name,
                                          ", whose credentials are in ", options.out, "."));
  return absl::OkStatus();
}

absl::Status ListUsers(const UsersOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::User> users, session.client.ListUsers());
  Json list = Json::array();
  Page table = {Heading({"NAME", "ROLE", "ADDED"})};
  for (const v1::User& user : users) {
    list.push_back({{"name", user.name()}, {"role", RoleWord(user.role())}, {"time", user.time()}});
    table.push_back({{user.name(), Style::kBold}, {RoleWord(user.role())}, {Age(user.time())}});
  }
  if (options.json) {
    session.Print(list);
  } else if (users.empty()) {
    session.console.Line("There is no user. Add one with `zerod users add NAME`.");
  } else {
    session.console.Lines(Tabulate(table, "llr"));
  }
  return absl::OkStatus();
}

absl::Status Users(const UsersOptions& options, const Session& session) {
  if (options.name.empty() != (options.action == "list"))
    return absl::InvalidArgumentError(
        "`add` and `remove` need a user's name, and `list` takes none");
  if (options.action == "add") return AddUser(options, session);
  if (!options.role.empty() || !options.out.empty())
    return absl::InvalidArgumentError("--role and --out are for `users add`");
  if (options.action == "list") return ListUsers(options, session);
  ZEROD_RETURN_IF_ERROR(session.client.RemoveUser(options.name));
  options.json
      ? session.Print({{"name", options.name}})
      : session.console.Line(absl::StrCat("Removed ", options.name, ". Their jobs go on."));
  return absl::OkStatus();
}

absl::Status Delete(const DeleteOptions& options, const Session& session) {
  std::vector<std::string> ids;  // First, since a name passes on to an older job.
  for (const std::string& job : options.jobs) {
    ZEROD_ASSIGN_OR_RETURN(ids.emplace_back(), IdOf(job, session.client));
  }
  for (const std::string& id : ids) {
    ZEROD_RETURN_IF_ERROR(session.client.Delete(id, options.files));
    session.console.Line(
        absl::StrCat("Deleted job ", id, options.files ? " and its files." : ". Its files stay."));
  }
  return absl::OkStatus();
}

absl::Status CopyStore(const std::filesystem::path& dir, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<JobStore> store,
                         JobStore::Open(dir, JobStore::Mode::kReadWrite));
  session.console.Doing("Copying the job store");
  ZEROD_RETURN_IF_ERROR(session.client.BackUp([&](const v1::BackUpResponse& part) {
    if (part.format() == JobStore::kFormat)
      return store->Write(std::vector<JobWrite>(part.values().begin(), part.values().end()));
    return absl::FailedPreconditionError(
        absl::StrCat("the coordinator's store has format ", part.format(),
                     ": make the backup with its release of zerod"));
  }));
  return store->Write({BackupMark{true}});
}

absl::Status BackUp(const BackupOptions& options, const Session& session) {
  ZEROD_RETURN_IF_ERROR(WriteSecretFolder(
      options.dir, [&](const std::filesystem::path& dir) { return CopyStore(dir, session); }));
  session.console.Line(absl::StrCat("Wrote ", options.dir,
                                    ". To restore it, give a copy to `zerod serve --state`."));
  return absl::OkStatus();
}

}  // namespace

void AddAdministrationCommands(Commands& commands) {
  auto [app, options] = AddRemote(commands, "users", "List, add or remove the cluster's users",
                                  {.json = true}, Users);
  AddText(app, "ACTION", options.action, "", "list (the default), add or remove")
      ->check(CLI::IsMember({"list", "add", "remove"}).description(""));
  AddText(app, "NAME", options.name, "", "The user to add or remove");
  AddText(app, "--role", options.role, "ROLE", "viewer, operator (the default) or administrator")
      ->check(CLI::IsMember(Roles()).description(""));
  AddText(app, "--out", options.out, "DIR",
          "New folder for the user's credentials (default: print the token)");

  const auto backup =
      AddRemote(commands, "backup", "Copy the coordinator's job store while it runs", {}, BackUp);
  AddText(backup.app, "DIR", backup.options.dir, "", "New folder on this machine")->required();
}

void AddDeleteCommand(Commands& commands) {
  auto [app, options] = AddRemote(commands, "delete", "Forget jobs that have ended", {}, Delete);
  app.add_option("ID", options.jobs, "The jobs' ids or names")->type_name("")->required();
  app.add_flag("--files", options.files, "Also delete what zerod wrote in their --out");
}

}  // namespace zerod
