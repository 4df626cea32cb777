#include "proto/endpoint.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace zerod {

absl::StatusOr<LoopbackAddress> ParseLoopbackAddress(std::string_view address) {
  const size_t colon = address.rfind(':');
  LoopbackAddress parsed;
  if (colon == std::string_view::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &parsed.port) || parsed.port < 0 ||
      parsed.port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat("'", address, "' is not HOST:PORT"));
  }
  parsed.host = address.substr(0, colon);
  if (parsed.host == "localhost") parsed.host = "127.0.0.1";
  in_addr ipv4{};
  if (parsed.host == "[::1]" || (inet_pton(AF_INET, parsed.host.c_str(), &ipv4) == 1 &&
                                 ntohl(ipv4.s_addr) >> 24 == IN_LOOPBACKNET)) {
    return parsed;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "'", address, "' is not on loopback, and the coordinator has no TLS: use 127.0.0.1"));
}

absl::StatusOr<std::string> TokenFromEnvironment() {
  const char* value = std::getenv(kTokenVariable);
  std::string token = value == nullptr ? "" : value;
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "set ", kTokenVariable, " to the coordinator's secret: printable ASCII, with no spaces"));
  }
  return token;
}

absl::StatusOr<std::string> RandomToken() {
  std::string bytes(16, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a random token");
  }
  return absl::BytesToHexString(bytes);
}

}  // namespace zerod
