// Standard input, output and error, for a program that has others to look after.

#ifndef ZEROD_HOST_STANDARD_STREAMS_H_
#define ZEROD_HOST_STANDARD_STREAMS_H_

#include <cstddef>
#include <string_view>

#include "absl/time/time.h"

namespace zerod {

// Occupies whichever of descriptors 0 to 2 is closed, so that no file gets its number and with it
// the program's messages. Using such a stream still fails. Call it first in main().
void ReserveStandardDescriptors();

inline constexpr size_t kMostUnreadBytes = 1 << 20;

// Writes to STDOUT_FILENO or STDERR_FILENO, in order, without waiting for the reader of a pipe or a
// terminal. Beyond kMostUnreadBytes the oldest texts are dropped, and a line says so. Thread-safe.
void PrintWithoutWaiting(int descriptor, std::string_view text);

// Before the process ends: waits until all of that is written, but for no longer than `patience`.
void AwaitPrinted(absl::Duration patience = absl::Seconds(1));

}  // namespace zerod

#endif  // ZEROD_HOST_STANDARD_STREAMS_H_
