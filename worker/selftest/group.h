// Checks run in child processes, so that a crash or a hang is one more line of the report. A child
// tells its parent what it does, in lines of JSON on its standard output.

#ifndef ZEROD_WORKER_SELFTEST_GROUP_H_
#define ZEROD_WORKER_SELFTEST_GROUP_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "worker/selftest/report.h"

namespace zerod::selftest {

// What one child is to do.
struct Task {
  enum class Kind { kDescribeHost, kDescribeGpus, kKernels, kLoneNccl, kRank };
  enum class Link { kSharedMemory, kGloo, kNccl };

  Kind kind = Kind::kKernels;
  std::string device = "cpu";
  // The rest is a rank's.
  Link link = Link::kSharedMemory;
  bool collectives = false;
  bool training = false;
  // RunGroup() fills these in.
  int rank = 0;
  int size = 1;
  std::string store;  // The path of an empty file, where the ranks meet.
};

// A child's arguments are this and a text for ParseTask().
inline constexpr std::string_view kTaskFlag = "--internal-task";
Task ParseTask(std::string_view text);

// kDescribeGpus tells a fact for each GPU, named as its device is, or else this one, with the
// reason.
inline constexpr std::string_view kNoGpuFact = "no GPU";

struct GroupResult {
  std::vector<Fact> facts;
  std::vector<CheckResult> checks;  // One has passed if it did so in every child.
};

// Runs this program once for each task, all at the same time. If a child fails, or says nothing for
// `timeout`, that fails the check that it was in, and the others are ended.
GroupResult RunGroup(std::vector<Task> tasks, absl::Duration timeout);

// The child's side: child.cc does the task, and calls the others.
void RunTask(const Task& task);
void Tell(const Fact& fact);
void TellBeginning(const std::string& check);
void Tell(const CheckResult& result);

}  // namespace zerod::selftest

#endif  // ZEROD_WORKER_SELFTEST_GROUP_H_
