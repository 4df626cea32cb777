#include "worker/selftest/selftest.h"

#include <cstdio>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "worker/selftest/group.h"
#include "worker/selftest/report.h"

namespace zerod::selftest {
namespace {

using Outcome = CheckResult::Outcome;

class Selftest {
 public:
  explicit Selftest(const Options& options) : options_(options) {}

  absl::StatusOr<bool> Run() {
    const absl::Time start = absl::Now();
    Section failures{"Describing the machine"};
    Describe(Task::Kind::kDescribeHost, failures);
    if (options_.device != "cpu") Describe(Task::Kind::kDescribeGpus, failures);
    std::vector<std::string> gpus;
    for (const Fact& fact : report_.machine) {
      if (fact.name.starts_with("cuda:")) gpus.push_back(fact.name);
      if (fact.name == kNoGpuFact && options_.device == "cuda") {
        return absl::InvalidArgumentError("--device cuda needs a GPU: " + fact.value);
      }
    }
    Print(FormatMachine(report_));
    if (!failures.checks.empty()) Add(std::move(failures));

    if (options_.device != "cuda") CheckCpu();
    if (!gpus.empty()) CheckGpus(gpus);

    report_.seconds = absl::ToDoubleSeconds(absl::Now() - start);
    std::fputs((options_.json ? FormatJson(report_) : FormatVerdict(report_)).c_str(), stdout);
    return report_.Count(Outcome::kFailed) == 0;
  }

 private:
  bool Wants(std::string_view part) const { return options_.only.empty() || options_.only == part; }

  void Describe(Task::Kind kind, Section& failures) {
    const GroupResult result = RunGroup({{kind}}, options_.timeout);
    report_.machine.insert(report_.machine.end(), result.facts.begin(), result.facts.end());
    for (const CheckResult& check : result.checks) {
      if (check.outcome == Outcome::kFailed) failures.checks.push_back(check);
    }
  }

  void CheckCpu() {
    if (Wants("kernels")) RunOn({"cpu"}, "Kernels on the CPU", {Task::Kind::kKernels});
    RunRanks({"cpu", "cpu"}, "2 ranks on the CPU, through shared memory", Task::Link::kSharedMemory,
             Wants("training"));
    RunRanks({"cpu", "cpu"}, "2 ranks on the CPU, over Gloo", Task::Link::kGloo, false);
  }

  void CheckGpus(const std::vector<std::string>& gpus) {
    if (Wants("kernels")) RunOn(gpus, "Kernels on each GPU", {Task::Kind::kKernels});
    if (gpus.size() > 1) {
      RunRanks(gpus, absl::StrCat(gpus.size(), " GPUs, over NCCL"), Task::Link::kNccl,
               Wants("training"));
      return;
    }
    RunRanks({gpus[0], gpus[0]}, "2 ranks on one GPU, over Gloo", Task::Link::kGloo,
             Wants("training"));
    if (Wants("collectives")) RunOn(gpus, "NCCL on one GPU", {Task::Kind::kLoneNccl});
  }

  void RunRanks(const std::vector<std::string>& devices, const std::string& title, Task::Link link,
                bool training) {
    const Task task{.kind = Task::Kind::kRank,
                    .link = link,
                    .collectives = Wants("collectives"),
                    .training = training};
    if (task.collectives || task.training) RunOn(devices, title, task);
  }

  void RunOn(const std::vector<std::string>& devices, const std::string& title, const Task& task) {
    std::vector<Task> tasks(devices.size(), task);
    for (size_t i = 0; i < devices.size(); ++i) tasks[i].device = devices[i];
    Add({title, RunGroup(std::move(tasks), options_.timeout).checks});
  }

  void Add(Section section) {
    Print(FormatSection(section));
    report_.sections.push_back(std::move(section));
  }

  void Print(const std::string& text) const {
    if (options_.json) return;
    std::fputs(text.c_str(), stdout);
    std::fflush(stdout);
  }

  const Options& options_;
  Report report_;
};

}  // namespace

absl::StatusOr<bool> RunSelftest(const Options& options) { return Selftest(options).Run(); }

}  // namespace zerod::selftest
