// The check for leaks lists a process's threads, and fails if it cannot. A rank that is confined to
// its roots cannot, so it goes without.

#include <dirent.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer calls it by this name.
extern "C" int __lsan_is_turned_off() {
  DIR* const threads = opendir("/proc/self/task");
  if (threads == nullptr) return 1;
  closedir(threads);
  return 0;
}
