// Preloaded, it plays a file system that cannot do everything.
//
//   NO_LOCKS           if set, there is neither flock() nor a lock by fcntl(), as on some Lustre
//   NO_FOLDER_RENAMES  while there is a file at this path, no folder can be renamed, as in a bucket

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdarg>
#include <cstdlib>

namespace zerod::limited_fs {
namespace {

int Lacks(int error) {
  errno = error;
  return -1;
}

template <typename Function>
Function* Original(Function& /*hook*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// Each stands in for the C library's function of that name.
int Lock(int file, int operation) asm("flock");
int Control(int file, int command, ...) asm("fcntl");
int Control64(int file, int command, ...) asm("fcntl64") __attribute__((alias("fcntl")));
int Rename(const char* from, const char* to) asm("rename");

int Lock(int file, int operation) {
  static const auto original = Original(Lock, "flock");
  return std::getenv("NO_LOCKS") != nullptr ? Lacks(ENOSYS) : original(file, operation);
}

int Control(int file, int command, ...) {
  static const auto original = Original(Control, "fcntl");
  if (command == F_SETLK && std::getenv("NO_LOCKS") != nullptr) return Lacks(ENOSYS);
  va_list rest;
  va_start(rest, command);
  void* const argument = va_arg(rest, void*);
  va_end(rest);
  return original(file, command, argument);
}

int Rename(const char* from, const char* to) {
  static const auto original = Original(Rename, "rename");
  const char* const sign = std::getenv("NO_FOLDER_RENAMES");
  struct stat info{};
  if (sign != nullptr && stat(sign, &info) == 0 && stat(from, &info) == 0 &&
      S_ISDIR(info.st_mode)) {
    return Lacks(EOPNOTSUPP);
  }
  return original(from, to);
}

}  // namespace zerod::limited_fs
