// The processes below this one, by /proc. A soak looks at no others, and signals no others.

#ifndef ZEROD_TESTS_SOAK_DESCENDANTS_H_
#define ZEROD_TESTS_SOAK_DESCENDANTS_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>

namespace zerod::soak {

struct Descendant {
  std::string program;
  pid_t parent = 0;
};

// From now on a process that outlives its parent stays below this one.
void AdoptOrphans();
// Call it only while no Subprocess exists.
void ReapOrphans();

// Those that have not ended.
std::map<pid_t, Descendant> Descendants();
// The same for a process and for one that is started again in its place. Empty if it has ended.
std::string CommandLineOf(pid_t pid);
// Returns false if `pid` is none of them.
bool SignalDescendant(pid_t pid, int signal);

struct Holdings {
  int64_t resident_bytes = 0;  // But for pages of files, which the kernel drops as it likes.
  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t mappings = 0;
};
Holdings HoldingsOf(pid_t pid);

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_DESCENDANTS_H_
