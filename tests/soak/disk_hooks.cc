// Preloaded into every process under test. It turns operations on files into the events of
// controls.h, at which it holds a thread or plays a full disk.
//
//   before the operation   read, write, mkdir, rename (the old name), remove
//   after it               synced, renamed (the new name)

#include <dlfcn.h>
#include <fnmatch.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <string>

#include "tests/soak/controls.h"

namespace zerod::soak {
namespace {

// Mapped as the library is loaded, before a rank or a task confines itself.
const char* const kRun = std::getenv(kRunVariable);
Controls* const kControls = kRun == nullptr ? nullptr : Controls::Map(kRun);

std::string PathOf(const char* path) { return path; }
std::string PathOf(int file) {
  char path[PATH_MAX];
  const ssize_t size =
      readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), path, sizeof path);
  return {path, size < 0 ? 0 : static_cast<size_t>(size)};
}

// Returns whether the disk is full for this event.
template <typename File>
bool Pass(const char* operation, File file) {
  if (kControls == nullptr) return false;
  if (kControls->tripwire != Controls::kArmed && kControls->refusals_left <= 0) return false;
  const int error = errno;
  const std::string event = operation + (" " + PathOf(file));
  const auto matches = [&event](const char* pattern) {
    return fnmatch(pattern, event.c_str(), FNM_EXTMATCH) == 0;
  };
  pid_t armed = Controls::kArmed;
  if (kControls->tripwire == armed && matches(kControls->tripwire_at) &&
      kControls->tripwire.compare_exchange_strong(armed, getpid())) {
    while (kControls->tripwire == getpid()) usleep(kHoldMicroseconds);
  }
  const bool full = kControls->refusals_left > 0 && matches(kControls->full_at);
  errno = error;
  return full;
}

int Refuse() {
  --kControls->refusals_left;
  ++kControls->refusals_made;
  errno = ENOSPC;
  return -1;
}

// Returns false if nothing fits, and otherwise leaves in `size` how much does.
bool HasRoom(int file, size_t& size) {
  if (!Pass("write", file)) return true;
  size /= 2;
  return size > 0 && !kControls->cut_short.exchange(true);
}

template <typename Function>
Function* Original(Function& /*hook*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// Each stands in for the C library's function of that name.
ssize_t Read(int file, void* data, size_t size, off_t offset) asm("pread");
ssize_t Write(int file, const void* data, size_t size) asm("write");
ssize_t WriteAt(int file, const void* data, size_t size, off_t offset) asm("pwrite");
ssize_t Copy(int from, off_t* from_offset, int to, off_t* to_offset, size_t size,
             unsigned flags) asm("copy_file_range");
int Sync(int file) asm("fdatasync");
int MakeFolder(const char* path, mode_t mode) asm("mkdir");
int Rename(const char* from, const char* to) asm("rename");
int Exchange(int from_dir, const char* from, int to_dir, const char* to,
             unsigned flags) asm("renameat2");
int Remove(const char* path) asm("remove");
int OpenSharedMemory(const char* name, int flags, mode_t mode) asm("shm_open");

ssize_t Read(int file, void* data, size_t size, off_t offset) {
  static const auto original = Original(Read, "pread");
  Pass("read", file);
  return original(file, data, size, offset);
}

ssize_t Write(int file, const void* data, size_t size) {
  static const auto original = Original(Write, "write");
  return HasRoom(file, size) ? original(file, data, size) : Refuse();
}

ssize_t WriteAt(int file, const void* data, size_t size, off_t offset) {
  static const auto original = Original(WriteAt, "pwrite");
  return HasRoom(file, size) ? original(file, data, size, offset) : Refuse();
}

ssize_t Copy(int from, off_t* from_offset, int to, off_t* to_offset, size_t size, unsigned flags) {
  static const auto original = Original(Copy, "copy_file_range");
  return HasRoom(to, size) ? original(from, from_offset, to, to_offset, size, flags) : Refuse();
}

int Sync(int file) {
  static const auto original = Original(Sync, "fdatasync");
  const int result = original(file);
  if (result == 0) Pass("synced", file);
  return result;
}

int MakeFolder(const char* path, mode_t mode) {
  static const auto original = Original(MakeFolder, "mkdir");
  return Pass("mkdir", path) ? Refuse() : original(path, mode);
}

int Rename(const char* from, const char* to) {
  static const auto original = Original(Rename, "rename");
  Pass("rename", from);
  const int result = original(from, to);
  if (result == 0) Pass("renamed", to);
  return result;
}

int Exchange(int from_dir, const char* from, int to_dir, const char* to, unsigned flags) {
  static const auto original = Original(Exchange, "renameat2");
  Pass("rename", from);
  const int result = original(from_dir, from, to_dir, to, flags);
  if (result == 0) Pass("renamed", to);
  return result;
}

int Remove(const char* path) {
  static const auto original = Original(Remove, "remove");
  Pass("remove", path);
  return original(path);
}

int OpenSharedMemory(const char* name, int flags, mode_t mode) {
  static const auto original = Original(OpenSharedMemory, "shm_open");
  if (kRun != nullptr && (flags & O_CREAT) != 0) {
    const std::string leaf = std::string("/") + name;
    const std::string link = kRun + (kSharedMemoryLinks + leaf);
    if (symlink(("/dev/shm" + leaf).c_str(), link.c_str()) != 0 && errno != EEXIST) std::abort();
  }
  return original(name, flags, mode);
}

}  // namespace zerod::soak
