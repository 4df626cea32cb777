// A child process that cannot outlive its parent.

#ifndef ZEROD_HOST_SUBPROCESS_H_
#define ZEROD_HOST_SUBPROCESS_H_

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "storage/descriptor.h"

namespace zerod {

struct ExitStatus {
  int code = 0;
  int signal = 0;         // Not 0 if a signal ended the process.
  std::string last_line;  // Of its log, if it is likely to say why the process ended.

  // Continues a sentence about the process: "was killed by signal 9 (SIGKILL)".
  std::string Describe() const;
};

struct SubprocessOptions {
  std::vector<std::string> argv;                   // argv[0] is the program's path.
  std::map<std::string, std::string> environment;  // On top of this process's.
  // Standard error is appended to it. If empty, only ExitStatus::last_line is kept.
  std::filesystem::path log;
  bool pipe_stdout = false;   // For ReadLine(); otherwise to the log.
  bool share_output = false;  // It writes where this process does, in place of either.
  // Left to the parent: a terminal or a service manager signals a whole process group.
  std::vector<int> ignored_signals;
  bool own_process_group = false;
  bool survives_parent = false;  // It must then end by itself, as when a pipe closes.
  std::vector<int> descriptors;  // Open in the child too, under the same numbers.
  // Called on another thread. It must not destroy the Subprocess.
  std::function<void(const ExitStatus&)> on_exit;
};

// Thread-safe, but for ReadLine().
class Subprocess {
 public:
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(SubprocessOptions options);
  // Kills the process and waits for it, without calling on_exit.
  ~Subprocess();

  pid_t pid() const { return pid_; }
  const std::filesystem::path& log() const { return options_.log; }

  // Does nothing once the process has ended.
  void Signal(int signal);
  // Nothing if it still runs after `timeout`.
  std::optional<ExitStatus> Wait(absl::Duration timeout);
  // Whether it is suspended, as by SIGSTOP.
  bool IsStopped();
  // The next line of its output. OutOfRange at the end, DeadlineExceeded after `timeout`.
  absl::StatusOr<std::string> ReadLine(absl::Duration timeout);

 private:
  explicit Subprocess(SubprocessOptions options) : options_(std::move(options)) {}

  absl::Status Spawn();
  void Reap();

  const SubprocessOptions options_;
  pid_t pid_ = -1;
  Descriptor log_;
  int64_t log_start_ = 0;
  Descriptor stdout_;
  std::string unread_;
  absl::Mutex mutex_;
  std::optional<ExitStatus> exit_ ABSL_GUARDED_BY(mutex_);
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;
  // Forks the child and waits for it. Linux kills the child when the *thread* that forked it ends,
  // so that thread has to last as long as the child.
  std::thread parent_thread_;
};

// The program of that name in the folder of the running one.
std::filesystem::path SiblingProgram(const std::string& name);

}  // namespace zerod

#endif  // ZEROD_HOST_SUBPROCESS_H_
