#include "host/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <future>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace zerod {
namespace {

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;

  bool Open() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return false;
    read_end = Descriptor(ends[0]);
    write_end = Descriptor(ends[1]);
    return true;
  }
};

std::vector<std::string> MergedEnvironment(const std::map<std::string, std::string>& extra) {
  std::vector<std::string> merged;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!extra.contains(std::string(*entry, std::strcspn(*entry, "="))))
      merged.emplace_back(*entry);
  }
  for (const auto& [name, value] : extra) merged.push_back(absl::StrCat(name, "=", value));
  return merged;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(), [](std::string& s) { return s.data(); });
  return pointers;
}

// Runs between fork and exec, so it may only make system calls. Returns only on failure.
void BecomeChild(const SubprocessOptions& options, pid_t parent, int output, int log, char** argv,
                 char** envp) {
  // The parent may have died before prctl took effect.
  if (prctl(PR_SET_PDEATHSIG, options.survives_parent ? 0 : SIGKILL) != 0 || getppid() != parent)
    return;
  if (options.own_process_group && setpgid(0, 0) != 0) return;
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT, SIGPIPE}) std::signal(signal, SIG_DFL);
  for (const int signal : options.ignored_signals) std::signal(signal, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  const int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (dup2(input, STDIN_FILENO) < 0) return;
  if (!options.share_output && (dup2(output, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0)) {
    return;
  }
  for (const int descriptor : options.descriptors) {
    if (fcntl(descriptor, F_SETFD, 0) != 0) return;
  }
  execve(argv[0], argv, envp);
}

std::string LastLine(int fd, int64_t start) {
  constexpr int64_t kLongest = 400;
  std::string tail(kLongest, '\0');
  const int64_t from = std::max<int64_t>(start, lseek(fd, 0, SEEK_END) - kLongest);
  tail.resize(std::max<ssize_t>(pread(fd, tail.data(), tail.size(), from), 0));
  const std::string_view text = absl::StripTrailingAsciiWhitespace(tail);
  return std::string(absl::StripLeadingAsciiWhitespace(text.substr(text.rfind('\n') + 1)));
}

}  // namespace

std::string ExitStatus::Describe() const {
  std::string text = signal == 0
                         ? absl::StrCat("exited with status ", code)
                         : absl::StrCat("was killed by signal ", signal, " (",
                                        signal == SIGKILL ? "SIGKILL" : strsignal(signal), ")");
  if (!last_line.empty()) absl::StrAppend(&text, ": ", last_line);
  return text;
}

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(SubprocessOptions options) {
  std::signal(SIGCHLD, SIG_DFL);  // If it was inherited as ignored, no exit status would be kept.
  std::unique_ptr<Subprocess> child(new Subprocess(std::move(options)));
  std::promise<absl::Status> promise;
  std::future<absl::Status> spawned = promise.get_future();
  child->parent_thread_ = std::thread([self = child.get(), promise = std::move(promise)]() mutable {
    const absl::Status status = self->Spawn();
    promise.set_value(status);
    if (status.ok()) self->Reap();
  });
  if (absl::Status status = spawned.get(); !status.ok()) return status;
  return child;
}

absl::Status Subprocess::Spawn() {
  log_ = Descriptor(options_.log.empty() ? memfd_create("log", MFD_CLOEXEC)
                                         : open(options_.log.c_str(),
                                                O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!log_.valid()) return absl::ErrnoToStatus(errno, "cannot write " + options_.log.native());
  log_start_ = lseek(log_.get(), 0, SEEK_END);

  Pipe output;
  Pipe failure;  // Carries errno if exec fails, and closes if it works.
  if (!failure.Open() || (options_.pipe_stdout && !output.Open())) {
    return absl::ErrnoToStatus(errno, "cannot make a pipe");
  }
  stdout_ = std::move(output.read_end);

  std::vector<std::string> arguments = options_.argv;
  std::vector<std::string> environment = MergedEnvironment(options_.environment);
  std::vector<char*> argv = Pointers(arguments);
  std::vector<char*> envp = Pointers(environment);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "cannot run " + arguments[0]);
  if (pid == 0) {
    BecomeChild(options_, parent, (options_.pipe_stdout ? output.write_end : log_).get(),
                log_.get(), argv.data(), envp.data());
    const int error = errno;
    _exit(write(failure.write_end.get(), &error, sizeof error) < 0 ? 126 : 127);
  }
  failure.write_end = Descriptor();
  int error = 0;
  if (TEMP_FAILURE_RETRY(read(failure.read_end.get(), &error, sizeof error)) > 0) {
    TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
    return absl::ErrnoToStatus(error, "cannot run " + arguments[0]);
  }
  pid_ = pid;
  return absl::OkStatus();
}

void Subprocess::Reap() {
  // The child stays a zombie until the lock is held, so Signal() cannot hit a reused pid.
  siginfo_t info{};
  TEMP_FAILURE_RETRY(waitid(P_PID, pid_, &info, WEXITED | WNOWAIT));
  ExitStatus status;
  (info.si_code == CLD_EXITED ? status.code : status.signal) = info.si_status;
  if (status.code != 0 || status.signal == SIGABRT)
    status.last_line = LastLine(log_.get(), log_start_);
  {
    const absl::MutexLock lock(mutex_);
    TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
    exit_ = status;
    if (abandoned_) return;
  }
  if (options_.on_exit) options_.on_exit(status);
}

Subprocess::~Subprocess() {
  {
    const absl::MutexLock lock(mutex_);
    abandoned_ = true;
  }
  Signal(SIGKILL);
  parent_thread_.join();
}

void Subprocess::Signal(int signal) {
  const absl::MutexLock lock(mutex_);
  if (pid_ > 0 && !exit_) kill(pid_, signal);
}

std::optional<ExitStatus> Subprocess::Wait(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  const auto ended = +[](std::optional<ExitStatus>* exit) { return exit->has_value(); };
  mutex_.AwaitWithTimeout(absl::Condition(ended, &exit_), timeout);
  return exit_;
}

bool Subprocess::IsStopped() {
  const absl::MutexLock lock(mutex_);
  siginfo_t info{};
  return !exit_ && waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
         info.si_pid != 0;
}

absl::StatusOr<std::string> Subprocess::ReadLine(absl::Duration timeout) {
  // Waiting in short turns keeps a suspension of this process from using up the time.
  constexpr absl::Duration kTurn = absl::Milliseconds(250);
  for (size_t searched = 0; unread_.find('\n', searched) == std::string::npos;) {
    searched = unread_.size();
    if (timeout <= absl::ZeroDuration()) return absl::DeadlineExceededError("no output in time");
    pollfd input{.fd = stdout_.get(), .events = POLLIN};
    if (poll(&input, 1, static_cast<int>(absl::ToInt64Milliseconds(kTurn))) <= 0) {
      timeout -= kTurn;
      continue;
    }
    char buffer[16384];
    const ssize_t size = TEMP_FAILURE_RETRY(read(stdout_.get(), buffer, sizeof buffer));
    if (size > 0) {
      unread_.append(buffer, size);
    } else if (unread_.empty()) {
      return absl::OutOfRangeError("the output has ended");
    } else {
      unread_ += '\n';
    }
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

std::filesystem::path SiblingProgram(const std::string& name) {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / name;
}

}  // namespace zerod
