#include "storage/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kTouchInterval(3);
constexpr int kClaimSeconds = 30;

// A claim's name is this, and then MODE-PID_SPACE-PID-RANDOM.
std::string ClaimPrefix(const fs::path& lock) { return lock.filename().native() + ".claim-"; }

// Equal for processes that mean the same by a process id.
std::string PidSpace() {
  utsname system{};
  uname(&system);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat space{};
  stat("/proc/self/ns/pid", &space);
  return absl::StrCat(Checksum(absl::StrCat(system.nodename, " ", boot, " ", space.st_ino)));
}

// By the file system's clock, and 0 if it is gone. Opening makes NFS ask its server.
time_t TouchTime(const fs::path& claim) {
  const Descriptor file(open(claim.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat info{};
  return (file.valid() ? fstat(file.get(), &info) : stat(claim.c_str(), &info)) == 0 ? info.st_mtime
                                                                                     : 0;
}

// Removes the claims of the dead on the way.
absl::Status CheckOtherClaims(const fs::path& lock, const fs::path& own, FileLock::Mode mode) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                         FileSystem::Real().List(lock.parent_path()));
  for (const std::string& name : names) {
    std::string_view rest = name;
    if (name == own.filename() || !absl::ConsumePrefix(&rest, ClaimPrefix(lock))) continue;
    const std::vector<std::string> parts = absl::StrSplit(rest, '-');
    pid_t pid = 0;
    if (parts.size() != 4 || !absl::SimpleAtoi(parts[2], &pid)) continue;
    const fs::path other = lock.parent_path() / name;
    const bool dead = parts[1] == PidSpace() ? kill(pid, 0) != 0 && errno == ESRCH
                                             : TouchTime(own) - TouchTime(other) > kClaimSeconds;
    if (dead) {
      ZEROD_RETURN_IF_ERROR(RemoveAll(other));
    } else if (mode == FileLock::Mode::kExclusive || parts[0] != "shared") {
      return absl::AbortedError(absl::StrCat(lock.native(), " is held: see ", name));
    }
  }
  return absl::OkStatus();
}

void KeepTouching(const std::stop_token& stop, const fs::path& claim) {
  std::mutex mutex;
  std::unique_lock held(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(held, stop, kTouchInterval, [&] { return stop.stop_requested(); })) {
    if (utimensat(AT_FDCWD, claim.c_str(), nullptr, 0) == 0 || errno != ENOENT) continue;
    absl::FPrintF(stderr, "%s was removed, so another process may be writing there. Exiting.\n",
                  claim.native());
    std::_Exit(1);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileLock>> FileLock::Take(const fs::path& path, Mode mode) {
  const bool shared = mode == Mode::kShared;
  absl::Status held = absl::AbortedError(path.native() + " is held by another process");
  std::unique_ptr<FileLock> lock(new FileLock());
  lock->file_ =
      Descriptor(open(path.c_str(), (shared ? O_RDONLY : O_RDWR) | O_CREAT | O_CLOEXEC, 0666));
  if (!lock->file_.valid()) return absl::ErrnoToStatus(errno, "cannot write " + path.native());
  if (flock(lock->file_.get(), (shared ? LOCK_SH : LOCK_EX) | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return held;
    ZEROD_RETURN_IF_ERROR(lock->Claim(path, mode));
  }
  struct stat file{};
  if (fstat(lock->file_.get(), &file) != 0 || file.st_nlink == 0) return held;
  return lock;
}

// Each claims first and looks then, so of two that come together at least one sees the other. If
// both do, chance decides who is first the next time.
absl::Status FileLock::Claim(const fs::path& path, Mode mode) {
  absl::BitGen random;
  const fs::path claim =
      path.parent_path() /
      absl::StrCat(ClaimPrefix(path), mode == Mode::kShared ? "shared-" : "exclusive-", PidSpace(),
                   "-", getpid(), "-", absl::Uniform<uint32_t>(random));
  for (int attempts_left = 3;; --attempts_left) {
    ZEROD_RETURN_IF_ERROR(WriteNewFile(claim, ""));
    absl::Status status = CheckOtherClaims(path, claim, mode);
    if (status.ok()) break;
    RemoveAll(claim).IgnoreError();
    if (attempts_left == 0 || !absl::IsAborted(status)) return status;
    std::this_thread::sleep_for(std::chrono::milliseconds(absl::Uniform(random, 0, 50)));
  }
  claim_ = claim;
  toucher_ = std::jthread(KeepTouching, claim);
  return absl::OkStatus();
}

void FileLock::RemoveClaim() {
  std::call_once(removed_, [this] {
    toucher_ = {};
    if (!claim_.empty()) RemoveAll(claim_).IgnoreError();
  });
}

}  // namespace zerod
