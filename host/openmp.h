// Cleans up after OpenMP's runtime.

#ifndef ZEROD_HOST_OPENMP_H_
#define ZEROD_HOST_OPENMP_H_

#include <sys/mman.h>
#include <sys/types.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace zerod {

// As it starts, LLVM's OpenMP runtime makes a file in /dev/shm, by which a second copy of it in the
// same process would notice the first. It removes that at exit, but a rank is always killed. So a
// rank removes its own once OpenMP has started, and its worker does if the rank died before that.
inline void RemoveOpenMpRegistration(pid_t process) {
  shm_unlink(absl::StrCat("/__KMP_REGISTERED_LIB_", process, "_", getuid()).c_str());
}

}  // namespace zerod

#endif  // ZEROD_HOST_OPENMP_H_
