// How long a real zerod-server keeps its callers waiting, by the number of ranks and of jobs.
// docs/performance.md explains the tables.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/time/clock.h"
#include "bench/simulated_hosts.h"
#include "client/client.h"
#include "host/clock.h"
#include "host/subprocess.h"
#include "rpc/convert.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

constexpr int kWarmUpSteps = 5;
constexpr int kRanks = SimulatedHosts::kRanks;

void Must(const absl::Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "coordinator_bench: %s\n", status.ToString());
  std::_Exit(1);
}

template <typename T>
T Must(absl::StatusOr<T> value) {
  Must(value.status());
  return *std::move(value);
}

class Timings {
 public:
  void Time(const auto& work) {
    const absl::Duration start = SteadyNow();
    work();
    Add(SteadyNow() - start);
  }
  void Add(absl::Duration time) { milliseconds_.push_back(absl::ToDoubleMilliseconds(time)); }

  // By nearest rank.
  double At(double share) {
    std::ranges::sort(milliseconds_);
    return milliseconds_[std::lround(std::ceil(share * static_cast<double>(milliseconds_.size()))) -
                         1];
  }
  std::string Summary() { return absl::StrFormat("%7.2f %7.2f", At(0.5), At(0.99)); }

 private:
  std::vector<double> milliseconds_;
};

class Server {
 public:
  Server() {
    endpoint_.token = Must(RandomToken());
    Start();
  }

  void Stop() { process_.reset(); }
  void Start() {
    process_ = Must(Subprocess::Start(
        {.argv = {SiblingProgram("zerod-server"), "--state", dir_ / "db", "--max-queue=100000"},
         .environment = EndpointVariables(endpoint_),
         .log = dir_ / "server.log",
         .pipe_stdout = true}));
    endpoint_.address = Must(process_->ReadLine(absl::Minutes(2)));
    client_ = Must(Client::Connect(endpoint_));
  }

  const Endpoint& endpoint() const { return endpoint_; }
  Client& client() const { return *client_; }

  std::string Submit(int workers) {
    v1::SubmitJobRequest request;
    *request.mutable_spec() = ToProto(JobSpec{
        .workload = BuiltInSpec{.model_dir = "/shared/model", .token_cache = "/shared/tokens"},
        .config_json =
            absl::StrFormat(R"({"train_batch_size": %d, "train_micro_batch_size_per_gpu": 1,
          "optimizer": {"type": "AdamW", "params": {"lr": 0.001}}})",
                            workers),
        .steps = 1'000'000'000,
        .out_dir = absl::StrCat("/shared/out/", ++submitted_),
        .workers = workers});
    return Must(client_->Submit(request)).id();
  }

  // From several threads, which share the syncs.
  void Fill(int jobs, bool cancel) {
    std::atomic<int> left = jobs;
    std::vector<std::jthread> threads(16);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        while (--left >= 0) {
          const std::string id = Submit(kRanks);
          if (cancel) Must(client_->Cancel(id));
        }
      });
    }
  }

  void RunJobsCommand() const {
    const auto command = Must(Subprocess::Start({.argv = {SiblingProgram("zerod"), "jobs"},
                                                 .environment = EndpointVariables(endpoint_),
                                                 .log = dir_ / "jobs.log"}));
    if (command->Wait(absl::Minutes(1)).value().code != 0)
      Must(absl::InternalError("`zerod jobs` failed"));
  }

  double ResidentMiB() const {
    double pages = 0;
    std::ifstream(absl::StrCat("/proc/", process_->pid(), "/statm")) >> pages >> pages;
    return pages * getpagesize() / 0x1p20;
  }

 private:
  const TempDir dir_;
  Endpoint endpoint_;
  std::unique_ptr<Subprocess> process_;
  std::unique_ptr<Client> client_;
  std::atomic<int> submitted_ = 0;
};

// The reports of some hosts, until all have their answers.
class Step {
 public:
  Step(SimulatedHosts& pool, int64_t step, int hosts) : pool_(pool), step_(step), left_(hosts) {}

  void Report(int host) {
    pool_.Report(host, step_, [this](const absl::Status& status) {
      Must(status);
      left_.DecrementCount();
    });
  }
  void Await() { left_.Wait(); }

 private:
  SimulatedHosts& pool_;
  const int64_t step_;
  absl::BlockingCounter left_;
};

void TimeRanks(int ranks, int steps) {
  Server server;
  const std::string id = server.Submit(ranks);
  const int hosts = ranks / kRanks;
  const auto pool = Must(SimulatedHosts::Start(server.endpoint(), hosts));
  Timings one_late;
  Timings all_at_once;
  Timings status;
  for (int round = -kWarmUpSteps, number = 0; round < steps; ++round) {
    for (const bool late : {true, false}) {
      Step step(*pool, ++number, hosts);
      absl::Duration start = SteadyNow();
      for (int host = 1; host < hosts; ++host) step.Report(host);
      for (int64_t reported = -1; late && reported < ranks - kRanks; start = SteadyNow()) {
        absl::SleepFor(absl::Milliseconds(1));
        status.Time([&] {
          reported = std::ranges::count_if(Must(server.client().Get(id)).status().ranks(),
                                           &v1::RankStatus::reported);
        });
      }
      step.Report(0);
      step.Await();
      if (round >= 0) (late ? one_late : all_at_once).Add(SteadyNow() - start);
    }
  }
  absl::PrintF("%7d   %s   %s   %s %8.0f\n", ranks, one_late.Summary(), all_at_once.Summary(),
               status.Summary(), server.ResidentMiB());
  server.Stop();
}

// The others are idle and busy by turns.
void TimeNeighbours(absl::Duration compute, int steps) {
  constexpr int kOthers = 20;
  constexpr int kTurns = 6;
  Server server;
  for (int job = 0; job <= kOthers; ++job) server.Submit(kRanks);
  const auto pool = Must(SimulatedHosts::Start(server.endpoint(), kOthers + 1));
  std::vector<int64_t> done(kOthers + 1);
  const auto decide = [&](int host) {
    Step step(*pool, ++done[host], 1);
    step.Report(host);
    step.Await();
  };
  Timings decisions[2];
  Timings whole[2];
  for (int turn = 0; turn < kTurns; ++turn) {
    const int busy = turn % 2;
    std::vector<std::jthread> others;
    for (int host = 1; busy == 1 && host <= kOthers; ++host) {
      others.emplace_back([&, host](const std::stop_token& stop) {
        for (absl::SleepFor(compute * host / kOthers); !stop.stop_requested();
             absl::SleepFor(compute))
          decide(host);
      });
    }
    for (int i = 0; i < 2 * steps / kTurns + 1; ++i) {
      whole[busy].Time([&] {
        absl::SleepFor(compute);
        decisions[busy].Time([&] { decide(0); });
      });
    }
  }
  absl::PrintF("%7.0f   %s   %s   %7.2f %7.2f %7.2f\n", absl::ToDoubleMilliseconds(compute),
               decisions[0].Summary(), decisions[1].Summary(), whole[0].At(0.5), whole[1].At(0.5),
               whole[1].At(0.5) / whole[0].At(0.5));
  server.Stop();
}

void PrintRatio(const char* what, Timings (&times)[2]) {
  absl::PrintF("%-8s %8.2f %8.2f %8.2f\n", what, times[0].At(0.5), times[1].At(0.5),
               times[1].At(0.5) / times[0].At(0.5));
}

// By turns on the two.
void TimeSubmits(Server (&servers)[2], int samples) {
  Timings submit[2];
  Timings cancel[2];
  for (int i = 0; i < 2 * samples; ++i) {
    std::string id;
    submit[i % 2].Time([&] { id = servers[i % 2].Submit(kRanks); });
    cancel[i % 2].Time([&] { Must(servers[i % 2].client().Cancel(id)); });
  }
  PrintRatio("submit", submit);
  PrintRatio("cancel", cancel);
}

void TimeQueue(int jobs, int samples) {
  Server servers[2];
  servers[0].Fill(10, /*cancel=*/false);
  servers[1].Fill(jobs, /*cancel=*/false);
  const auto one = Must(SimulatedHosts::Start(servers[0].endpoint(), 1));
  const auto other = Must(SimulatedHosts::Start(servers[1].endpoint(), 1));
  absl::PrintF("\n%-8s %8d %8d    ratio\n", "queued", 10, jobs);
  TimeSubmits(servers, samples);
}

void TimeHistory(int jobs, int samples) {
  constexpr int kRuns = 21;
  Server servers[2];
  servers[0].Fill(100, /*cancel=*/true);
  absl::PrintF("\nMiB after each tenth of %d jobs:", jobs);
  for (int tenth = 0; tenth < 10; ++tenth) {
    servers[1].Fill(jobs / 10, /*cancel=*/true);
    absl::SleepFor(absl::Seconds(3));  // It unloads them with its next checks.
    absl::PrintF(" %.1f", servers[1].ResidentMiB());
  }
  absl::PrintF("\n%-8s %8d %8d    ratio\n", "ended", 100, jobs);
  Timings start[2];
  Timings list[2];
  for (int i = 0; i < 2 * kRuns; ++i) {
    Server& server = servers[i % 2];
    server.Stop();
    start[i % 2].Time([&] { server.Start(); });
    list[i % 2].Time([&] { server.RunJobsCommand(); });
  }
  PrintRatio("start", start);
  PrintRatio("jobs", list);
  TimeSubmits(servers, samples);
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  std::vector<std::string> tables = {"ranks", "neighbours", "queue", "history"};
  std::vector<int> sizes = {8, 1024, 16384};
  int queued = 10'000;
  int ended = 100'000;
  int samples = 300;
  CLI::App app("Times a coordinator with simulated workers, over gRPC on loopback.");
  app.option_defaults()->always_capture_default();
  app.add_option("TABLE", tables, "The tables to make")->check(CLI::IsMember(tables));
  app.add_option("--ranks", sizes, "A row for each; multiples of 8")->check(CLI::Range(8, 16384));
  app.add_option("--queued", queued, "Jobs in the long queue")->check(CLI::Range(1, 99'999));
  app.add_option("--ended", ended, "Jobs in the long history")->check(CLI::PositiveNumber);
  app.add_option("--samples", samples, "For each figure")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::setvbuf(stdout, nullptr, _IONBF, 0);

  const auto wants = [&](const char* table) { return std::ranges::count(tables, table) > 0; };
  std::puts("Milliseconds: the median and, in a pair, the 99th percentile.");
  if (wants("ranks")) {
    absl::PrintF("\n  ranks   %15s   %15s   %15s      MiB\n", "last report", "first report",
                 "status");
    for (const int ranks : sizes) zerod::TimeRanks(ranks - ranks % zerod::kRanks, samples);
  }
  if (wants("neighbours")) {
    absl::PrintF("\ncompute   %15s   %15s   %7s %7s   ratio\n", "decision alone", "beside 20",
                 "step", "beside");
    for (const int compute : {100, 10, 0})
      zerod::TimeNeighbours(absl::Milliseconds(compute), samples);
  }
  if (wants("queue")) zerod::TimeQueue(queued, samples);
  if (wants("history")) zerod::TimeHistory(ended, samples);
}
