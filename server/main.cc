// zerod-server: the coordinator.

#include <cstdio>
#include <memory>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "proto/endpoint.h"
#include "server/coordinator.h"
#include "server/rpc_server.h"

namespace zerod {
namespace {

// Returns only if it cannot start.
absl::Status Serve(const std::string& state, const std::string& listen, Lease lease) {
  ZEROD_ASSIGN_OR_RETURN(const Address wanted, ParseAddress(listen));
  if (!wanted.loopback) return absl::InvalidArgumentError("'" + listen + "' is not on loopback");
  ZEROD_ASSIGN_OR_RETURN(const std::string token, TokenFromEnvironment());
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<JobStore> store,
                         JobStore::Open(state, JobStore::Mode::kReadWrite));
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Coordinator> coordinator,
                         Coordinator::Create(std::move(store), lease));
  ZEROD_ASSIGN_OR_RETURN(const std::string address, ServeForever(*coordinator, wanted, token));
  absl::PrintF("%s\n", address);
  std::fflush(stdout);
  while (true) {
    absl::SleepFor(lease.interval());
    coordinator->Tick();
  }
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  using zerod::Lease;
  std::string state;
  std::string listen = "127.0.0.1:0";
  double lease_seconds = absl::ToDoubleSeconds(Lease().length);
  CLI::App app("zerod's coordinator. It takes its token from ZEROD_TOKEN, and prints its address.");
  app.add_option("--state", state, "The folder of its database")->required();
  app.add_option("--listen", listen, "HOST:PORT, on loopback; port 0 picks a free one")
      ->capture_default_str();
  app.add_option("--lease", lease_seconds, "Seconds of silence after which a process is frozen")
      ->check(CLI::Range(Lease::kFewestSeconds, Lease::kMostSeconds))
      ->capture_default_str();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = zerod::Serve(state, listen, {absl::Seconds(lease_seconds)});
  absl::FPrintF(stderr, "zerod-server: %s\n", status.message());
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
