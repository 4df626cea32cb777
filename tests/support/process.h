// Runs a program for a test. Failures throw, a missed deadline too.

#ifndef ZEROD_TESTS_SUPPORT_PROCESS_H_
#define ZEROD_TESTS_SUPPORT_PROCESS_H_

#include <sys/types.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "tests/support/temp_dir.h"

namespace zerod {

class Subprocess;

using Environment = std::map<std::string, std::string>;  // On top of the test's own.

inline constexpr absl::Duration kProcessDeadline = absl::Minutes(5);

struct ProcessResult {
  int exit_code = 0;  // 128 + signal if a signal ended it, as in a shell.
  int signal = 0;
  std::string out;
  std::string err;

  std::string output() const { return out + err; }
};

// The program runs in a process group of its own. If it still runs, that group dies with this
// object.
class Process {
 public:
  // argv[0] is the program's path.
  explicit Process(std::vector<std::string> argv, Environment environment = {});
  ~Process();

  pid_t pid() const;
  void Signal(int signal);
  // As a terminal does.
  void SignalGroup(int signal);

  // Reads standard output up to the next line that has `text`, and returns that line.
  std::string WaitForLine(std::string_view text, absl::Duration deadline = kProcessDeadline);
  // The result has all of the output, what WaitForLine() read too.
  ProcessResult Wait(absl::Duration deadline = kProcessDeadline);

  // Its standard error so far.
  std::string err() const;

  // The live processes of its group, itself included: their command lines, by pid.
  std::map<pid_t, std::string> Group() const;

 private:
  bool ReadLine(absl::Time deadline, std::string& line);

  const std::string program_;
  TempDir dir_;
  std::unique_ptr<Subprocess> child_;
  std::string out_;
};

ProcessResult RunProcess(std::vector<std::string> argv, Environment environment = {},
                         absl::Duration deadline = kProcessDeadline);

}  // namespace zerod

#endif  // ZEROD_TESTS_SUPPORT_PROCESS_H_
