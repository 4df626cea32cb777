#include "tests/cluster/cluster_fixture.h"

#include <csignal>
#include <iostream>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/support/paths.h"

namespace zerod {

ClusterTest::ClusterTest() {
  ModelFixture::Gpt2().Write(root_ / "model");
  std::string text;
  for (int i = 0; i < 500; ++i) absl::StrAppend(&text, i * i, " ");
  dir_.Write(root_ / "squares.txt", text);
  Do({"credentials", credentials_});
}

void ClusterTest::TearDown() {
  if (!HasFailure()) return;
  workers_.emplace("the coordinator", std::move(server_));
  for (const auto& [name, process] : workers_) {
    if (!process) continue;
    process->SignalGroup(SIGKILL);
    std::cerr << "--- " << name << "\n" << process->Wait().output();
  }
}

void ClusterTest::StartServer() {
  server_ = Start({"serve", "--state", dir_ / "state", "--listen", address_}, "coordinator");
  address_ = server_->WaitForLine("127.0.0.1:");
}

Process& ClusterTest::StartWorker(const std::string& name, const std::string& rank_program,
                                  const std::vector<int>& holds) {
  Environment environment = Role("worker");
  environment["FAKE_RELEASE"] = root_ / "release";
  for (const int step : holds) absl::StrAppend(&environment["FAKE_EVENTS"], "0:", step, ":hold,");
  const Words words = {
      BuiltProgram("zerod"),     "worker", "--name", name, "--root", root_, "--rank-program",
      BuiltProgram(rank_program)};
  return *workers_.emplace(name, std::make_unique<Process>(words, environment))->second;
}

Environment ClusterTest::Role(const std::string& role) const {
  return {{"ZEROD_COORDINATOR", address_},
          {"ZEROD_CREDENTIALS", credentials_ / role},
          {"ZEROD_TOKEN", ""},
          {"ZEROD_SERVER_NAME", ""},
          {"ZEROD_INSECURE", ""}};
}

std::unique_ptr<Process> ClusterTest::Start(Words words, const std::string& role) const {
  words.insert(words.begin(), BuiltProgram("zerod"));
  return std::make_unique<Process>(words, Role(role));
}

ProcessResult ClusterTest::Try(const Words& words, const std::string& role) const {
  return Start(words, role)->Wait();
}

std::string ClusterTest::Do(const Words& words) const {
  const ProcessResult result = Try(words);
  if (result.exit_code == 0) return result.out;
  throw std::runtime_error(absl::StrCat("zerod ", absl::StrJoin(words, " "), " exited with ",
                                        result.exit_code, ":\n", result.output()));
}

ClusterTest::Json ClusterTest::Report(Words words) const {
  words.emplace_back("--json");
  return Json::parse(Do(words));
}

ClusterTest::Words ClusterTest::JobFlags(const std::string& out, const Words& flags) const {
  Words all = {"--model",
               root_ / "model",
               "--data",
               root_ / "squares.txt",
               "--out",
               root_ / out,
               "--seq-len=16",
               "--batch-size=4",
               "--micro-batch-size=1",
               "--precision=fp32",
               "--reproducible"};
  all.insert(all.end(), flags.begin(), flags.end());
  return all;
}

std::string ClusterTest::Submit(const std::string& out, const Words& flags) const {
  Words words = JobFlags(out, flags);
  words.insert(words.begin(), "submit");
  return std::string(absl::StripAsciiWhitespace(Do(words)));
}

ClusterTest::Json ClusterTest::Await(const Words& words,
                                     const std::function<bool(const Json&)>& wanted) const {
  const absl::Time deadline = absl::Now() + kProcessDeadline;
  while (true) {
    Json report = Report(words);
    if (wanted(report)) return report;
    if (absl::Now() > deadline || (report.contains("state") && report["state"] == "failed")) {
      throw std::runtime_error(absl::StrCat(absl::StrJoin(words, " "), " stays ", report.dump()));
    }
    absl::SleepFor(absl::Milliseconds(100));
  }
}

ClusterTest::Json ClusterTest::AwaitReason(const std::string& id, const std::string& part) const {
  return Await({"status", id}, [&](const Json& status) {
    return absl::StrContains(status["reason"].get<std::string>(), part);
  });
}

void ClusterTest::AwaitWorkers(size_t count) const {
  Await({"workers"}, [count](const Json& workers) { return workers.size() == count; });
}

std::vector<ClusterTest::Json> ClusterTest::Watched(const std::string& output,
                                                    const std::string& key) {
  std::vector<Json> values;
  for (const std::string_view line : absl::StrSplit(output, '\n', absl::SkipEmpty())) {
    const Json object = Json::parse(line);
    if (object.contains(key)) values.push_back(object[key]);
  }
  return values;
}

}  // namespace zerod
