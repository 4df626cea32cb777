// Has the kernel keep a process within its roots, with Landlock.

#ifndef ZEROD_HOST_SANDBOX_CONFINE_H_
#define ZEROD_HOST_SANDBOX_CONFINE_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "host/sandbox/roots.h"

namespace zerod {

// Linux 5.19 or later, with Landlock switched on and not filtered out by a container's runtime.
bool KernelCanConfine();

enum class Devices { kNone, kSharedMemory, kGpus };

// Set in a process that a launcher has confined already, with more to read than Confine() knows of.
inline constexpr char kConfinedVariable[] = "ZEROD_CONFINED";

// From now on the calling thread, and the threads and processes that it starts, can write only
// below the writable roots. Besides the roots and `also_readable`, they can read only the system's
// libraries, an allowed Python's, and the few files that describe the machine and its network.
// With kSharedMemory they can also use all of /dev/shm, and with kGpus what CUDA and NCCL open too.
//
// Does nothing unless the roots are limited() and KernelCanConfine().
absl::Status Confine(const Roots& roots,
                     const std::vector<std::filesystem::path>& also_readable = {},
                     Devices devices = Devices::kNone);

}  // namespace zerod

#endif  // ZEROD_HOST_SANDBOX_CONFINE_H_
