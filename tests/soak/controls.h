// The memory that a soak shares with the processes under test. It ties a fault to a step or to an
// operation on a file, so that the fault falls at the same point on a machine of any speed.

#ifndef ZEROD_TESTS_SOAK_CONTROLS_H_
#define ZEROD_TESTS_SOAK_CONTROLS_H_

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace zerod::soak {

// Names the run's folder, which holds the next two.
inline constexpr char kRunVariable[] = "ZEROD_SOAK_RUN";
inline constexpr char kControlsFile[] = "/controls";
// A folder with a link to each named piece of shared memory that a process has created.
inline constexpr char kSharedMemoryLinks[] = "/shm";

inline constexpr int kMostWorkers = 3;
inline constexpr useconds_t kHoldMicroseconds = 5000;

// All zeros is a valid state. An *event* is an operation and an absolute path, as in
// "write /a/b": disk_hooks.cc has the list. The patterns are fnmatch's, with FNM_EXTMATCH.
struct Controls {
  static constexpr pid_t kArmed = -1;
  using Pattern = char[256];

  // Null on failure.
  static Controls* Map(const std::string& run) {
    const int file = open((run + kControlsFile).c_str(), O_RDWR | O_CLOEXEC);
    void* const data = mmap(nullptr, sizeof(Controls), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return data == MAP_FAILED ? nullptr : static_cast<Controls*>(data);
  }

  struct Rank {
    std::atomic<pid_t> pid;
    std::atomic<int64_t> generation;
    std::atomic<int64_t> step;  // The one that it is about to begin, or is in.
  };
  Rank ranks[kMostWorkers];
  // Rank 0 begins neither this step nor a later one, and so the others wait too.
  std::atomic<int64_t> gate;

  // The ranks of this worker die as they start.
  std::atomic<pid_t> broken_worker;

  // This rank never gets past the end of its step.
  std::atomic<pid_t> stuck_rank;

  // While it is kArmed, the first thread with a matching event puts its process's id here, and
  // waits until that is taken away.
  std::atomic<pid_t> tripwire;
  Pattern tripwire_at;

  // So many matching events fail with ENOSPC, after one write that is cut short.
  std::atomic<int64_t> refusals_left;
  std::atomic<int64_t> refusals_made;
  std::atomic<bool> cut_short;
  Pattern full_at;
};

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_CONTROLS_H_
