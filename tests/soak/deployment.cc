#include "tests/soak/deployment.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <functional>
#include <map>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/client.h"
#include "rpc/conventions.h"
#include "storage/files.h"
#include "tests/soak/descendants.h"
#include "tests/support/paths.h"

namespace zerod::soak {
namespace {

bool Runs(const std::unique_ptr<Subprocess>& process) {
  return process && !process->Wait(absl::ZeroDuration());
}

JobView ViewOf(const v1::JobStatus& status) {
  using enum JobView::State;
  JobView view{.generation = status.generation(),
               .start_step = status.start_step(),
               .step = status.step_state().step(),
               .checkpoint_step = status.checkpoint_step(),
               .settled_step = status.settled_step(),
               .has_replica = status.has_replica(),
               .workers = status.members_size(),
               .error = status.reason()};
  if (status.state() == v1::JOB_STATE_RUNNING) view.state = kRunning;
  if (status.state() == v1::JOB_STATE_PAUSED) view.state = kPaused;
  if (status.state() == v1::JOB_STATE_SUCCEEDED) view.state = kSucceeded;
  if (status.state() == v1::JOB_STATE_FAILED) view.state = kFailed;
  return view;
}

// What the two have in common: a coordinator to ask.
class Coordinated : public Deployment {
 public:
  void Resize(int workers) override {
    options_.workers = workers;
    Ask("to resize", [&] { return client_->Resize(job_, workers).ok(); });
    AwaitPool(workers);
  }
  void Pause() override {
    Ask("to pause", [&] { return client_->Pause(job_).ok(); });
  }
  void Resume() override {
    Ask("to resume", [&] { return client_->Resume(job_).ok(); });
  }

  bool HasSpareWorker() override {
    std::vector<v1::Worker> pool;
    Ask("for its workers", [&] { return !(pool = Pool()).empty(); });
    return std::ranges::count_if(pool, [](const v1::Worker& worker) {
             return !worker.draining() && worker.set_aside().empty();
           }) > 1;
  }

 protected:
  // A closing terminal signals a process's children too.
  static void SignalAsTerminal(pid_t top, int signal) {
    std::set<pid_t> family = {top};
    const std::map<pid_t, Descendant> all = Descendants();
    for (size_t known = 0;
         signal == SIGHUP && std::exchange(known, family.size()) < family.size();) {
      for (const auto& [pid, process] : all) {
        if (family.contains(process.parent)) family.insert(pid);
      }
    }
    for (const pid_t pid : family) SignalDescendant(pid, signal);
  }

  Coordinated(const Testbed& testbed, DeploymentOptions options)
      : testbed_(testbed), options_(std::move(options)) {}

  // Starts again what is to run.
  virtual void Tend() = 0;

  void Connect(const Endpoint& endpoint) {
    client_ =
        Client::Connect(endpoint, {.deadline = absl::Seconds(2), .patience = absl::ZeroDuration()})
            .value();
  }

  void Ask(std::string_view what, const std::function<bool()>& answered) {
    Await(absl::StrCat("asking the coordinator ", what), [&] {
      Tend();
      return client_ && answered();
    });
  }

  std::optional<v1::JobStatus> Status() const {
    if (!client_) return std::nullopt;
    const absl::StatusOr<v1::Job> job = client_->Get(job_);
    return job.ok() ? std::optional(job->status()) : std::nullopt;
  }

  std::vector<v1::Worker> Pool() const {
    return client_->ListWorkers().value_or(std::vector<v1::Worker>());
  }
  void AwaitPool(int workers) {
    Ask("for its workers", [&] { return std::ssize(Pool()) >= workers; });
  }

  Words NextCommand(Words words) {
    // A job that is submitted again counts its generations anew.
    for (Controls::Rank& rank : testbed_.controls().ranks) rank.generation = 0;
    words.insert(words.end(), options_.flags.begin(), options_.flags.end());
    words.insert(words.end(),
                 {"--out", testbed_.out(), "--stage", absl::StrCat(options_.stage++ % 4),
                  "--workers", absl::StrCat(options_.workers)});
    return words;
  }

  std::string Lease() const { return absl::StrCat(absl::ToDoubleSeconds(options_.lease)); }

  static void AwaitNoProcess() {
    Await("a process has outlived its parent", [] { return Descendants().empty(); });
  }

  const Testbed& testbed_;
  DeploymentOptions options_;
  std::unique_ptr<Client> client_;
  std::string job_;
};

class TrainCommand final : public Coordinated {
 public:
  TrainCommand(const Testbed& testbed, DeploymentOptions options)
      : Coordinated(testbed, std::move(options)) {
    RunAgain();
  }

  std::optional<JobView> Poll() override {
    Tend();
    if (const std::optional<ExitStatus> exit = train_->Wait(absl::ZeroDuration())) {
      if (signalled_ != 0) return std::nullopt;
      const bool succeeded = exit->code == 0 && exit->signal == 0;
      return JobView{.state = succeeded ? JobView::State::kSucceeded : JobView::State::kFailed,
                     .error = absl::StrCat("train ", exit->Describe())};
    }
    const std::optional<v1::JobStatus> status = Status();
    // The job has ended for its user only when the command has.
    if (!status || ViewOf(*status).ended()) return std::nullopt;
    return ViewOf(*status);
  }

  void RunAgain() override {
    client_.reset();
    signalled_ = 0;
    stale_access_ = Access();
    train_ = testbed_.Start("train",
                            NextCommand({"zerod", "train", "--lease", Lease(), "--rank-program",
                                         BuiltProgram("gated_rank")}),
                            {}, /*pipe_stdout=*/true);
  }

  std::vector<pid_t> Printers() const override { return {train_->pid()}; }

  void Terminate(pid_t /*worker*/, int signal) override {
    SignalAsTerminal(train_->pid(), signalled_ = signal);
    Await("train is to pause its job",
          [&] { return !Runs(train_) || Status().value_or(v1::JobStatus()).pause_wanted(); });
  }

  void KillEverything() override {
    train_->Signal(signalled_ = SIGKILL);
    AwaitNoProcess();
  }

  void ShutDown() override {}

 private:
  std::string Access() const {
    return ReadFile(testbed_.local_out() / "state/coordinator.env").value_or("");
  }

  void Tend() override {
    if (const std::optional<ExitStatus> exit = train_->Wait(absl::ZeroDuration())) {
      client_.reset();
      if (signalled_ == 0) return;
      if (exit->signal != signalled_) throw std::runtime_error("train " + exit->Describe());
      RunAgain();
    }
    if (client_) return;
    const std::string access = Access();
    if (access.empty() || access == stale_access_) return;
    Environment variables;
    for (const std::string_view line : absl::StrSplit(access, '\n', absl::SkipEmpty())) {
      variables.insert(std::pair<std::string, std::string>(
          absl::StrSplit(absl::StripPrefix(line, "export "), '=')));
    }
    job_ = variables.at(kJobVariable);
    Connect({.address = variables.at(kCoordinatorVariable), .token = variables.at(kTokenVariable)});
  }

  std::unique_ptr<Subprocess> train_;
  int signalled_ = 0;
  std::string stale_access_;  // What a killed `train` has left.
};

class ClusterOfDaemons final : public Coordinated {
 public:
  ClusterOfDaemons(const Testbed& testbed, DeploymentOptions options, std::filesystem::path inputs)
      : Coordinated(testbed, std::move(options)), inputs_(std::move(inputs)) {
    StartServer(/*pipe_stdout=*/true);
    endpoint_.address = server_->ReadLine(kProcessDeadline).value();
    endpoint_.insecure = true;  // So the workers batch their calls, as on several hosts.
    Connect(endpoint_);
    RunAgain();
  }

  std::optional<JobView> Poll() override {
    Tend();
    const std::optional<v1::JobStatus> status = Status();
    return status ? std::optional(ViewOf(*status)) : std::nullopt;
  }

  void RunAgain() override {
    AwaitPool(kMostWorkers);
    job_ = testbed_
               .Start("submit", NextCommand({"zerod", "submit", "--min-workers", "1"}),
                      EndpointVariables(endpoint_), /*pipe_stdout=*/true)
               ->ReadLine(kProcessDeadline)
               .value();
  }

  std::vector<pid_t> Printers() const override {
    std::vector<pid_t> pids;
    for (const std::unique_ptr<Subprocess>& worker : workers_) {
      if (Runs(worker)) pids.push_back(worker->pid());
    }
    return pids;
  }

  void Terminate(pid_t worker, int signal) override {
    if (worker != 0) SignalAsTerminal(worker, signal);
    Ask("whether the worker is leaving", [&] {
      return std::ranges::any_of(Pool(), &v1::Worker::draining) || !Descendants().contains(worker);
    });
  }

  void KillEverything() override {
    // Stopped first, so that none of them learns of the others' end, as in a power cut.
    server_->Signal(SIGSTOP);
    for (std::unique_ptr<Subprocess>& worker : workers_) worker.reset();
    server_.reset();
    AwaitNoProcess();
  }

  void ShutDown() override {
    Await("a rank or a task is left after its job", [&] {
      Tend();
      return Descendants().size() == workers_.size() + 1;
    });
    for (const std::unique_ptr<Subprocess>& worker : workers_) worker->Signal(SIGTERM);
    Await("the workers are to leave", [&] { return std::ranges::none_of(workers_, Runs); });
    server_.reset();
  }

 private:
  void StartServer(bool pipe_stdout) {
    server_ = testbed_.Start("server",
                             {"zerod-server", "--state", testbed_.dir() / "db", "--listen",
                              endpoint_.address, "--http", "off", "--lease", Lease()},
                             EndpointVariables(endpoint_), pipe_stdout);
  }

  // A crash would go unseen if the process were simply replaced.
  static void RequireNoCrash(const std::unique_ptr<Subprocess>& process) {
    if (!process) return;
    const ExitStatus exit = process->Wait(absl::ZeroDuration()).value();
    if (std::set{0, SIGHUP, SIGKILL, SIGTERM}.contains(exit.signal)) return;
    throw std::runtime_error(process->log().stem().native() + " " + exit.Describe());
  }

  void Tend() override {
    if (!Runs(server_)) {
      RequireNoCrash(server_);
      StartServer(/*pipe_stdout=*/false);
    }
    for (size_t i = 0; i < workers_.size(); ++i) {
      if (Runs(workers_[i])) continue;
      RequireNoCrash(workers_[i]);
      const std::string name = absl::StrCat("worker-", i);
      workers_[i] = testbed_.Start(
          name,
          {"zerod-worker", "--name", name, "--root", testbed_.dir(), "--root",
           testbed_.store() != nullptr ? testbed_.out() : testbed_.dir(), "--read-root", inputs_,
           "--no-query", "--rank-program", BuiltProgram("gated_rank")},
          EndpointVariables(endpoint_), /*pipe_stdout=*/true);
    }
  }

  const std::filesystem::path inputs_;
  Endpoint endpoint_{.address = "127.0.0.1:0", .token = RandomToken().value()};
  std::unique_ptr<Subprocess> server_;
  std::array<std::unique_ptr<Subprocess>, kMostWorkers> workers_;
};

}  // namespace

std::unique_ptr<Deployment> Deployment::Train(const Testbed& testbed, DeploymentOptions options) {
  return std::make_unique<TrainCommand>(testbed, std::move(options));
}

std::unique_ptr<Deployment> Deployment::Cluster(const Testbed& testbed, DeploymentOptions options,
                                                const std::filesystem::path& inputs) {
  return std::make_unique<ClusterOfDaemons>(testbed, std::move(options), inputs);
}

}  // namespace zerod::soak
