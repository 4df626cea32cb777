// How the coordinator answers a call, and sends a stream.

#ifndef ZEROD_SERVER_REPLY_H_
#define ZEROD_SERVER_REPLY_H_

#include <functional>

#include "absl/status/statusor.h"

namespace zerod {

// Called exactly once, at once or later, on any thread and perhaps with the coordinator's lock
// held: it must not block or call back in. So a call that waits takes no thread.
template <typename Response>
using Reply = std::function<void(absl::StatusOr<Response>)>;

template <typename Response>
struct Stream {
  std::function<void(Reply<Response>)> next;  // For each message, one at a time.
  std::function<void()> close;                // Any number of times.
};

// What a stream's Reply gets in place of a message when the stream ends well.
inline absl::Status EndOfStream() { return absl::OutOfRangeError("the stream has ended"); }

}  // namespace zerod

#endif  // ZEROD_SERVER_REPLY_H_
