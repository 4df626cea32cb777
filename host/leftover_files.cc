#include "host/leftover_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"

namespace zerod {
namespace {

// 0 if there is no such file.
ino_t InodeOf(const std::string& path) {
  struct stat file{};
  return lstat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

}  // namespace

LeftoverFiles::LeftoverFiles(pid_t process, std::filesystem::path prefix)
    : process_(open(absl::StrCat("/proc/", process).c_str(), O_DIRECTORY | O_CLOEXEC)),
      prefix_(std::move(prefix)),
      watcher_([this] {
        while (!ended_.WaitForNotificationWithTimeout(absl::Seconds(1))) Look();
      }) {}

LeftoverFiles::~LeftoverFiles() {
  ended_.Notify();
  watcher_.join();
  for (const auto& [path, inode] : files_) {
    if (InodeOf(path) == inode) unlink(path.c_str());
  }
}

// Reading a process's mappings holds it up, and there is seldom a reason to.
bool LeftoverFiles::AnyIsUnknown() const {
  std::error_code error;
  for (std::filesystem::directory_iterator file(prefix_.parent_path(), error), end;
       !error && file != end; file.increment(error)) {
    const std::string& path = file->path().native();
    if (path.starts_with(prefix_.native()) && !files_.contains(path)) return true;
  }
  return false;
}

void LeftoverFiles::Look() {
  const absl::MutexLock lock(mutex_);
  if (!AnyIsUnknown()) return;
  std::ifstream mappings(absl::StrCat("/proc/self/fd/", process_.get(), "/maps"));
  for (std::string line; std::getline(mappings, line);) {
    const size_t start = line.find('/');
    if (start == std::string::npos) continue;
    const std::string path = line.substr(start);
    if (!path.starts_with(prefix_.native())) continue;
    if (const ino_t inode = InodeOf(path); inode != 0) files_[path] = inode;
  }
}

}  // namespace zerod
