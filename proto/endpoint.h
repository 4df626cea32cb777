#ifndef ZEROD_PROTO_ENDPOINT_H_
#define ZEROD_PROTO_ENDPOINT_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace zerod {

inline constexpr char kCoordinatorVariable[] = "ZEROD_COORDINATOR";
// The token travels in the environment, since other users can read a command line.
inline constexpr char kTokenVariable[] = "ZEROD_TOKEN";

// Between two tries of a call to a coordinator that is down.
inline constexpr absl::Duration kRetryPause = absl::Milliseconds(50);

// How to reach a coordinator.
struct Endpoint {
  std::string address;  // HOST:PORT.
  std::string token;
};

struct LoopbackAddress {
  std::string host;  // "127.x.y.z" or "[::1]".
  int port = 0;
};

// Nothing is encrypted, so any other host is an InvalidArgument error. "localhost" is 127.0.0.1.
absl::StatusOr<LoopbackAddress> ParseLoopbackAddress(std::string_view address);

absl::StatusOr<std::string> TokenFromEnvironment();

// 128 bits from the kernel, in hexadecimal.
absl::StatusOr<std::string> RandomToken();

}  // namespace zerod

#endif  // ZEROD_PROTO_ENDPOINT_H_
