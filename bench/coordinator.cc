// How long a real zerod-server keeps a step waiting, by the number of workers and the length of the
// job's history. docs/performance.md explains the columns.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/simulated_workers.h"
#include "core/status_macros.h"
#include "host/subprocess.h"
#include "rpc/convert.h"
#include "rpc/rpc.h"
#include "server/jobs/job_machine.h"
#include "storage/job_store/job_store.h"
#include "tests/support/temp_dir.h"
#include "zerod/v1/control.grpc.pb.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int kWarmUpSteps = 5;

class Timings {
 public:
  void Add(BenchClock::duration time) {
    milliseconds_.push_back(std::chrono::duration<double, std::milli>(time).count());
  }

  // The median and the 99th percentile, by nearest rank.
  std::string Summary() {
    std::ranges::sort(milliseconds_);
    const auto at = [this](double share) {
      return milliseconds_[std::lround(
                               std::ceil(share * static_cast<double>(milliseconds_.size()))) -
                           1];
    };
    return absl::StrFormat("%7.2f %7.2f", at(0.5), at(0.99));
  }

 private:
  std::vector<double> milliseconds_;
};

// A store with one queued job that has taken `history` steps.
absl::Status WriteStore(const fs::path& dir, int workers, int64_t history) {
  v1::Job job;
  job.set_id("1");
  job.set_sequence(1);
  *job.mutable_spec() = ToProto(JobSpec{
      .workload = BuiltInSpec{.model_dir = "/shared/model", .token_cache = "/shared/tokens"},
      .config_json = absl::StrFormat(
          R"({"train_batch_size": %d, "train_micro_batch_size_per_gpu": 1,
          "optimizer": {"type": "AdamW", "params": {"lr": 0.001}}})",
          workers),
      .steps = history + 1'000'000'000,
      .out_dir = "/shared/out",
      .workers = workers});
  ZEROD_ASSIGN_OR_RETURN(const JobMachine machine, JobMachine::Create(job, Lease(), Instant()));
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<JobStore> store,
                         JobStore::Open(dir, JobStore::Mode::kReadWrite));
  ZEROD_RETURN_IF_ERROR(store->Write({machine.job()}));
  JobChange change{.status = machine.status()};
  for (int64_t step = 1; step <= history; ++step) {
    change.status.mutable_step_state()->set_step(step);
    change.status.mutable_step_state()->set_applied(step);
    const double noise = std::sin(static_cast<double>(step));
    v1::StepRecord& record = change.step.emplace();
    *record.mutable_decision() =
        ToProto(StepDecision{.loss = 3 + noise,
                             .grad_norm = 2 + noise,
                             .lr = 0.001,
                             .tokens = 1024,
                             .next = FromProto(change.status.step_state())});
    record.set_seconds(2 - noise);
    ZEROD_RETURN_IF_ERROR(store->Write({JobUpdate{job.id(), change}}));
  }
  return absl::OkStatus();
}

// Each write is synced, so a million of them are made in memory and then moved to the disk.
absl::Status MakeStore(const fs::path& dir, int workers, int64_t history) {
  if (history == 0 || access("/dev/shm", W_OK) != 0) return WriteStore(dir, workers, history);
  const fs::path fast = absl::StrCat("/dev/shm/zerod-bench-", getpid());
  const bool written = WriteStore(fast, workers, history).ok();
  if (written) fs::copy(fast, dir);
  fs::remove_all(fast);
  sync();
  return written ? absl::OkStatus() : WriteStore(dir, workers, history);
}

int64_t ThreadsOf(pid_t pid) {
  return std::distance(fs::directory_iterator(absl::StrCat("/proc/", pid, "/task")), {});
}

absl::Status Measure(int workers, int64_t history, int steps, int sharing) {
  const TempDir dir;
  ZEROD_RETURN_IF_ERROR(MakeStore(dir / "db", workers, history));
  Endpoint endpoint;
  ZEROD_ASSIGN_OR_RETURN(endpoint.token, RandomToken());
  ZEROD_ASSIGN_OR_RETURN(
      const std::unique_ptr<Subprocess> server,
      Subprocess::Start({.argv = {SiblingProgram("zerod-server"), "--state", dir / "db"},
                         .environment = EndpointVariables(endpoint),
                         .log = dir / "server.log",
                         .pipe_stdout = true}));
  ZEROD_ASSIGN_OR_RETURN(endpoint.address, server->ReadLine(absl::Minutes(2)));
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<SimulatedWorkers> pool,
                         SimulatedWorkers::Start(endpoint, workers, sharing));
  ZEROD_ASSIGN_OR_RETURN(const Connection connection, Connection::Open(endpoint));
  const auto control = v1::ControlService::NewStub(connection.channel());
  const auto count_reports = [&]() -> absl::StatusOr<int64_t> {
    v1::GetJobRequest request;
    request.set_job_id("1");
    v1::GetJobResponse response;
    ZEROD_RETURN_IF_ERROR(
        FromGrpc(control->GetJob(connection.NewContext().get(), request, &response)));
    const v1::JobStatus& status = response.job().status();
    if (status.generation() != 1) return absl::InternalError(status.fault().cause());
    return std::ranges::count_if(status.ranks(), &v1::RankStatus::reported);
  };

  Timings one_late;
  Timings all_at_once;
  Timings status;
  int64_t threads = 0;
  int64_t step = history;
  for (int round = -kWarmUpSteps; round < steps; ++round) {
    for (const bool late : {true, false}) {
      ++step;
      for (int rank = 0; rank < workers - 1; ++rank) pool->Report(rank, step);
      while (late) {
        ZEROD_ASSIGN_OR_RETURN(const int64_t reports, count_reports());
        if (reports == workers - 1) break;
        absl::SleepFor(absl::Milliseconds(1));
      }
      if (late) threads = std::max(threads, ThreadsOf(server->pid()));
      const BenchClock::time_point sent = BenchClock::now();
      pool->Report(workers - 1, step);
      ZEROD_ASSIGN_OR_RETURN(const BenchClock::time_point answered, pool->AwaitReplies());
      if (round >= 0) (late ? one_late : all_at_once).Add(answered - sent);
    }
    const BenchClock::time_point asked = BenchClock::now();
    ZEROD_RETURN_IF_ERROR(count_reports().status());
    if (round >= 0) status.Add(BenchClock::now() - asked);
  }
  absl::PrintF("%7d %9d   %s   %s   %s %8d\n", workers, history, one_late.Summary(),
               all_at_once.Summary(), status.Summary(), threads);
  std::fflush(stdout);
  return absl::OkStatus();
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  std::vector<int> sizes = {8, 64, 1024};
  int64_t history = 1'000'000;
  int steps = 300;
  int sharing = 1;
  CLI::App app("Times a coordinator with simulated workers, over gRPC on loopback.");
  app.add_option("--workers", sizes, "A row for each")
      ->check(CLI::Range(1, 16384))
      ->capture_default_str();
  app.add_option("--history", history, "Earlier steps, for one more row at the first size")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  app.add_option("--steps", steps, "Samples a column")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("--sharing", sharing, "Workers on each connection; real ones share none")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  absl::PrintF("%17s   %15s   %15s   %15s %8s\n", "", "one late, ms", "all at once, ms",
               "status, ms", "server");
  const char* columns = "    p50     p99";
  absl::PrintF("workers   history   %s   %s   %s  threads\n", columns, columns, columns);
  absl::Status status;
  for (const int workers : sizes) {
    if (status.ok()) status = zerod::Measure(workers, 0, steps, sharing);
  }
  if (status.ok() && history > 0) status = zerod::Measure(sizes[0], history, steps, sharing);
  if (!status.ok()) absl::FPrintF(stderr, "coordinator_bench: %s\n", status.ToString());
  return status.ok() ? 0 : 1;
}
