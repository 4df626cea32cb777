// The clock for leases and deadlines, which setting the date does not move.

#ifndef ZEROD_HOST_CLOCK_H_
#define ZEROD_HOST_CLOCK_H_

#include <chrono>

#include "absl/time/time.h"

namespace zerod {

// The time since some moment, the same for as long as this machine runs.
inline absl::Duration SteadyNow() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace zerod

#endif  // ZEROD_HOST_CLOCK_H_
