// A coordinator's address and a caller's credentials, from flags and from the environment.

#ifndef ZEROD_RPC_ENDPOINT_H_
#define ZEROD_RPC_ENDPOINT_H_

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace zerod {

inline constexpr char kCoordinatorVariable[] = "ZEROD_COORDINATOR";
// The token travels in the environment, since other users can read a command line.
inline constexpr char kTokenVariable[] = "ZEROD_TOKEN";
// A folder with the next two files.
inline constexpr char kCredentialsVariable[] = "ZEROD_CREDENTIALS";
inline constexpr char kCaFile[] = "ca.pem";
inline constexpr char kTokenFile[] = "token";
inline constexpr char kServerNameVariable[] = "ZEROD_SERVER_NAME";
inline constexpr char kInsecureVariable[] = "ZEROD_INSECURE";

// Between two attempts at a call to a coordinator that is down.
inline constexpr absl::Duration kRetryPause = absl::Milliseconds(50);

// How to reach a coordinator.
struct Endpoint {
  std::string address;  // HOST:PORT.
  std::string token;
  std::string credentials;  // Its kCaFile has signed the coordinator's certificate. Empty: no TLS.
  std::string server_name;  // What the coordinator's certificate must name. Empty: HOST.
  bool insecure = false;    // No TLS, even with `credentials` or beyond loopback.
};

// `address`, perhaps `credentials`, and the rest from the variables above. An empty variable counts
// as unset. kTokenVariable wins over the folder's kTokenFile.
absl::StatusOr<Endpoint> EndpointFromEnvironment(std::string address, std::string credentials = "");
// Every variable above, so that a child reaches `endpoint` whatever else it would inherit.
std::map<std::string, std::string> EndpointVariables(const Endpoint& endpoint);

struct Address {
  std::string host;  // A name, "a.b.c.d" or "[IPv6]". "localhost" has become 127.0.0.1.
  int port = 0;
  bool numeric = false;
  bool loopback = false;
};

// Asks no DNS server, so no other name than "localhost" counts as loopback.
absl::StatusOr<Address> ParseAddress(std::string_view address);

// Printable ASCII, with no spaces.
bool IsToken(std::string_view text);
// From kTokenVariable alone.
absl::StatusOr<std::string> TokenFromEnvironment();

// A certificate, a key or tokens.
absl::StatusOr<std::string> ReadCredential(std::string_view folder, std::string_view name);

// 128 bits from the kernel, in hexadecimal.
absl::StatusOr<std::string> RandomToken();

}  // namespace zerod

#endif  // ZEROD_RPC_ENDPOINT_H_
