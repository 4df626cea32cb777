// zerod-server: the coordinator.

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <memory>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "host/flags/program_flags.h"
#include "host/standard_streams.h"
#include "rpc/access.h"
#include "rpc/conventions.h"
#include "rpc/endpoint.h"
#include "server/coordinator.h"
#include "server/monitor/serve_monitor.h"
#include "server/rpc_server.h"

namespace zerod {
namespace {

struct Options {
  std::string state;
  std::string listen = "127.0.0.1:0";
  std::string http = "127.0.0.1:0";
  std::string credentials;
  bool insecure = false;
  ClusterOptions cluster;
};

// Each worker and each rank has a connection, and the usual soft limit is 1,024.
absl::Status AllowManyConnections() {
  constexpr rlim_t kFewestDescriptors = 32;  // With half of that, gRPC aborts as it starts.
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return absl::OkStatus();
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_cur >= kFewestDescriptors) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("too few file descriptors: ulimit -n is ",
                                                   files.rlim_cur, ", and it needs at least ",
                                                   kFewestDescriptors));
}

// Returns only if it cannot start.
absl::Status Serve(const Options& options) {
  sigset_t finish;
  sigemptyset(&finish);
  sigaddset(&finish, kFinishSignal);
  pthread_sigmask(SIG_BLOCK, &finish, nullptr);  // Before there is another thread.
  ZEROD_ASSIGN_OR_RETURN(Access first, Access::Load(options.credentials, options.insecure));
  ZEROD_ASSIGN_OR_RETURN(const Address wanted, first.ListenAddress(options.listen));
  LiveAccess access(std::move(first));
  ZEROD_RETURN_IF_ERROR(AllowManyConnections());
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<JobStore> store,
                         JobStore::Open(options.state, JobStore::Mode::kReadWrite));
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Coordinator> coordinator,
                         Coordinator::Create(std::move(store), options.cluster));
  ZEROD_ASSIGN_OR_RETURN(const RunningMonitor monitor,
                         ServeMonitor(*coordinator, access, options.http));
  ZEROD_ASSIGN_OR_RETURN(const RpcServer rpcs, ServeRpcs(*coordinator, wanted, access));
  PrintWithoutWaiting(STDOUT_FILENO,
                      absl::StrCat(rpcs.address, "\n", monitor.server ? monitor.url + "\n" : ""));
  const timespec interval = absl::ToTimespec(options.cluster.lease.interval());
  while (sigtimedwait(&finish, nullptr, &interval) < 0) {
    coordinator->Tick();
    if (const std::string news = access.Reload(); !news.empty()) coordinator->Log(news);
  }
  rpcs.finish();
  coordinator->Flush();
  AwaitPrinted();
  std::_Exit(0);
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  zerod::ReserveStandardDescriptors();
  std::signal(SIGPIPE, SIG_IGN);  // It goes on when the reader of its log has left.
  zerod::Options options;
  CLI::App app("zerod's coordinator. When it is ready it prints its address, and its page's.");
  zerod::AddProgramFlags(app, "zerod-server");
  app.add_option("--state", options.state, "The folder of its database")
      ->type_name("DIR")
      ->required();
  app.add_option("--listen", options.listen, "HOST:PORT; port 0 picks a free one")
      ->capture_default_str();
  app.add_option("--http", options.http, "HOST:PORT of the page and the metrics, or off")
      ->capture_default_str();
  app.add_option("--credentials", options.credentials,
                 "The folder of its certificate, key and tokens. Without it there is no TLS, and "
                 "ZEROD_TOKEN has every role")
      ->type_name("DIR")
      ->envname(zerod::kCredentialsVariable);
  app.add_flag("--insecure", options.insecure, "Use no TLS, even beyond loopback");
  zerod::AddLeaseFlag(app, options.cluster.lease.length);
  app.add_option("--max-queue", options.cluster.max_queue,
                 "Most unfinished jobs that it holds at once")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  zerod::AddValue(app, "--keep-ended", "DAYS",
                  "Delete jobs, but not their files, so long after they end (default: never)",
                  [&options](const std::string& text) {
                    const double days = zerod::ParseNumber("--keep-ended", text);
                    if (days <= 0)
                      throw CLI::ValidationError("--keep-ended", "it must be more than 0");
                    options.cluster.keep_ended = absl::Hours(24) * days;
                  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = zerod::Serve(options);
  zerod::AwaitPrinted();
  absl::FPrintF(stderr, "zerod-server: %s%s\n", status.message(),
                absl::IsDataLoss(status)
                    ? ". Restore it from a backup, or move it away and submit the jobs again: "
                      "each resumes from its checkpoints"
                    : "");
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
