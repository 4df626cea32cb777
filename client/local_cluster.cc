#include "client/local_cluster.h"

#include <csignal>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

// A dying process's sockets close a moment before its status can be had.
constexpr absl::Duration kDying = absl::Seconds(2);
// For a worker to end its rank, which may have much memory to give back.
constexpr absl::Duration kLeaving = absl::Seconds(10);

std::string WorkerName(size_t index) { return absl::StrCat("worker-", index); }

std::string SeeLog(const Subprocess& process) {
  return absl::StrCat(" (log: ", process.log().native(), ")");
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(const Options& options) {
  std::unique_ptr<LocalCluster> cluster(new LocalCluster(options.lease));
  Endpoint& endpoint = cluster->endpoint_;
  ZEROD_ASSIGN_OR_RETURN(endpoint.token, RandomToken());
  const auto start = [&](std::vector<std::string> argv, const std::string& name) {
    return Subprocess::Start({.argv = std::move(argv),
                              .environment = {{kTokenVariable, endpoint.token}},
                              .log = options.logs / (name + ".log"),
                              .pipe_stdout = true,
                              .ignore_sigint = true});
  };

  ZEROD_ASSIGN_OR_RETURN(cluster->server_,
                         start({SiblingProgram("zerod-server"), "--state", options.store, "--lease",
                                absl::StrCat(absl::ToDoubleSeconds(options.lease.length))},
                               "server"));
  ZEROD_ASSIGN_OR_RETURN(endpoint.address,
                         cluster->AwaitReady(*cluster->server_, "the coordinator"));
  cluster->watchdog_ = std::thread(&LocalCluster::WatchServer, cluster.get());

  for (int i = 0; i < options.workers; ++i) {
    ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<Subprocess> worker,
                           start({SiblingProgram("zerod-worker"), "--coordinator", endpoint.address,
                                  "--name", WorkerName(i), "--rank-program", options.rank_program},
                                 WorkerName(i)));
    cluster->workers_.push_back(std::move(worker));
  }
  for (int i = 0; i < options.workers; ++i) {
    ZEROD_RETURN_IF_ERROR(cluster->AwaitReady(*cluster->workers_[i], WorkerName(i)).status());
  }
  return cluster;
}

LocalCluster::~LocalCluster() {
  stopping_.Notify();
  if (watchdog_.joinable()) watchdog_.join();
  if (server_ && server_->IsStopped()) server_->Signal(SIGKILL);  // A worker may be waiting for it.
  for (const std::unique_ptr<Subprocess>& worker : workers_) {
    worker->Signal(SIGTERM);
    worker->Signal(SIGCONT);
  }
  // Each Subprocess then kills what is left.
  for (const std::unique_ptr<Subprocess>& worker : workers_) worker->Wait(kLeaving);
}

// Each program prints one line when it is ready.
absl::StatusOr<std::string> LocalCluster::AwaitReady(Subprocess& process,
                                                     std::string_view name) const {
  absl::StatusOr<std::string> line = process.ReadLine(lease_.start_up());
  if (line.ok()) return line;
  const std::optional<ExitStatus> exit = process.Wait(kDying);
  return absl::AbortedError(absl::StrCat(
      name, " did not start", exit ? ": it " + exit->Describe() : " in time", SeeLog(process)));
}

// The coordinator watches everybody else. Ctrl-Z suspends this thread as well, so it does not
// count.
void LocalCluster::WatchServer() {
  absl::Duration stopped;
  while (!stopping_.WaitForNotificationWithTimeout(lease_.interval())) {
    stopped = server_->IsStopped() ? stopped + lease_.interval() : absl::ZeroDuration();
    if (stopped <= lease_.length) continue;
    server_was_frozen_ = true;
    server_->Signal(SIGKILL);
    return;
  }
}

std::string LocalCluster::ExplainFailure(std::string_view reason) {
  for (size_t i = 0; i < workers_.size(); ++i) {
    if (!reason.starts_with(WorkerName(i) + " ")) continue;
    Subprocess& worker = *workers_[i];
    const std::optional<ExitStatus> exit = worker.IsStopped() ? std::nullopt : worker.Wait(kDying);
    return absl::StrCat(exit ? absl::StrCat(WorkerName(i), " ", exit->Describe()) : reason,
                        SeeLog(worker));
  }
  return std::string(reason);
}

std::string LocalCluster::ExplainLostCoordinator(const absl::Status& error) {
  std::string how = absl::StrCat("cannot be reached: ", error.message());
  if (server_was_frozen_) {
    how = absl::StrCat("was frozen for ", absl::FormatDuration(lease_.length));
  } else if (const std::optional<ExitStatus> exit = server_->Wait(kDying)) {
    how = exit->Describe();
  }
  return absl::StrCat("the coordinator ", how, SeeLog(*server_));
}

}  // namespace zerod
