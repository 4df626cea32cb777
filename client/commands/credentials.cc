// zerod credentials.

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/commands/certificates.h"
#include "client/commands/commands.h"
#include "client/commands/secret_folder.h"
#include "client/terminal/console.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "rpc/access.h"
#include "rpc/endpoint.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// The most that Apple's systems accept from a private authority, for the coordinator's page.
constexpr int kDefaultDays = 824;

struct CredentialsOptions {
  std::string dir;
  std::vector<std::string> hosts;
  std::optional<int> days;
};

absl::Status WriteRoles(const fs::path& dir, const Certificates& certificates) {
  const fs::path coordinator = dir / "coordinator";
  ZEROD_RETURN_IF_ERROR(CreateDirectories(coordinator));
  ZEROD_RETURN_IF_ERROR(WriteNewFile(coordinator / kCertificateFile, certificates.certificate));
  ZEROD_RETURN_IF_ERROR(WriteNewFile(coordinator / kKeyFile, certificates.key));
  for (const char* role : {"viewer", "operator", "worker"}) {
    ZEROD_ASSIGN_OR_RETURN(std::string token, RandomToken());
    token += '\n';
    ZEROD_RETURN_IF_ERROR(WriteNewFile(coordinator / absl::StrCat(role, ".token"), token));
    ZEROD_RETURN_IF_ERROR(CreateDirectories(dir / role));
    ZEROD_RETURN_IF_ERROR(WriteNewFile(dir / role / kTokenFile, token));
    ZEROD_RETURN_IF_ERROR(WriteNewFile(dir / role / kCaFile, certificates.authority));
    ZEROD_RETURN_IF_ERROR(FileSystem::Real().SyncDirectory(dir / role));
  }
  return FileSystem::Real().SyncDirectory(coordinator);
}

absl::Status Create(const CredentialsOptions& options, const std::vector<std::string>& hosts) {
  ZEROD_ASSIGN_OR_RETURN(const Certificates certificates,
                         MakeCertificates(hosts, options.days.value_or(kDefaultDays)));
  return WriteSecretFolder(options.dir,
                           [&](const fs::path& dir) { return WriteRoles(dir, certificates); });
}

int Credentials(const CredentialsOptions& options, StopSignals& signals) {
  Console console;
  std::vector<std::string> hosts = options.hosts;
  for (const char* local : {"localhost", "127.0.0.1", "::1"}) {
    if (std::ranges::count(hosts, local) == 0) hosts.emplace_back(local);
  }
  const StopSignals::Handler leave_no_secret_behind(signals, [] {});
  if (const absl::Status status = Create(options, hosts); !status.ok()) {
    console.Note(status.message());
    return absl::IsInvalidArgument(status) || absl::IsPermissionDenied(status) ? kExitBadInput
                                                                               : kExitFailed;
  }
  console.Line(absl::StrCat("Made credentials for ", absl::StrJoin(hosts, ", "), ", good for ",
                            Counted(options.days.value_or(kDefaultDays), "day"), ".\n"));
  Page roles;
  const auto add = [&](const char* role, const char* use) {
    roles.push_back({{(fs::path(options.dir) / role).native(), Style::kBold}, {use}});
  };
  add("coordinator", "for `zerod serve`; it holds every secret");
  add("worker", "for `zerod worker`");
  add("operator", "for the administrator, who adds the others with `zerod users`");
  add("viewer", "for people who only look, and for Prometheus");
  console.Lines(Tabulate(roles, "ll"));
  console.Line(
      "\nCopy each to where it is needed, and name it in --credentials or "
      "ZEROD_CREDENTIALS.");
  return kExitDone;
}

}  // namespace

void AddCredentialsCommand(Commands& commands) {
  auto [app, options] = commands.Add<CredentialsOptions>(
      "credentials", "Make the certificates and tokens for a new cluster", Credentials);
  AddText(app, "DIR", options.dir, "", "New folder to create, with a subfolder for each role")
      ->required();
  app.add_option("--host", options.hosts, "A name or IP address of the coordinator; repeatable")
      ->type_name("HOST")
      ->allow_extra_args(false);
  AddWhole(app, "--days", options.days, 1, "Days until the certificates expire (default: 824)",
           36500);
}

}  // namespace zerod
