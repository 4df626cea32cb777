#include "rpc/endpoint.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/environment.h"

namespace zerod {
namespace {

bool IsHostName(std::string_view host) {
  return !host.empty() && std::ranges::all_of(host, [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  });
}

}  // namespace

absl::StatusOr<Endpoint> EndpointFromEnvironment(std::string address, std::string credentials) {
  const std::string insecure = Variable(kInsecureVariable);
  if (!insecure.empty() && insecure != "0" && insecure != "1") {
    return absl::InvalidArgumentError(
        absl::StrCat(kInsecureVariable, " must be 0 or 1, not '", insecure, "'"));
  }
  if (credentials.empty()) credentials = Variable(kCredentialsVariable);
  Endpoint endpoint{.address = std::move(address),
                    .credentials = std::move(credentials),
                    .server_name = Variable(kServerNameVariable),
                    .insecure = insecure == "1"};
  if (endpoint.credentials.empty() || !Variable(kTokenVariable).empty()) {
    ZEROD_ASSIGN_OR_RETURN(endpoint.token, TokenFromEnvironment());
    return endpoint;
  }
  ZEROD_ASSIGN_OR_RETURN(endpoint.token, ReadCredential(endpoint.credentials, kTokenFile));
  absl::StripAsciiWhitespace(&endpoint.token);
  if (IsToken(endpoint.token)) return endpoint;
  return absl::InvalidArgumentError(
      absl::StrCat(endpoint.credentials, "/", kTokenFile, " must hold one token and nothing else"));
}

std::map<std::string, std::string> EndpointVariables(const Endpoint& endpoint) {
  return {{kCoordinatorVariable, endpoint.address},
          {kTokenVariable, endpoint.token},
          {kCredentialsVariable, endpoint.credentials},
          {kServerNameVariable, endpoint.server_name},
          {kInsecureVariable, endpoint.insecure ? "1" : ""}};
}

absl::StatusOr<Address> ParseAddress(std::string_view address) {
  absl::Status wrong = absl::InvalidArgumentError(absl::StrCat("'", address, "' is not HOST:PORT"));
  const size_t colon = address.rfind(':');
  Address parsed;
  if (colon == std::string_view::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &parsed.port) || parsed.port < 0 ||
      parsed.port > 65535) {
    return wrong;
  }
  std::string& host = parsed.host;
  host = address.substr(0, colon);
  if (host == "localhost") host = "127.0.0.1";
  in_addr ipv4{};
  in6_addr ipv6{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) {
    parsed.numeric = true;
    parsed.loopback = ntohl(ipv4.s_addr) >> 24 == IN_LOOPBACKNET;
  } else if (host.starts_with('[') && host.ends_with(']') &&
             inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &ipv6) == 1) {
    parsed.numeric = true;
    parsed.loopback = IN6_IS_ADDR_LOOPBACK(&ipv6);
  } else if (!IsHostName(host)) {
    return wrong;
  }
  return parsed;
}

bool IsToken(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isgraph);
}

absl::StatusOr<std::string> TokenFromEnvironment() {
  std::string token = Variable(kTokenVariable);
  if (IsToken(token)) return token;
  return absl::InvalidArgumentError(absl::StrCat(
      "set ", kTokenVariable, " to the coordinator's secret (printable ASCII, with no spaces), or ",
      "give a folder of credentials"));
}

absl::StatusOr<std::string> ReadCredential(std::string_view folder, std::string_view name) {
  constexpr size_t kLongest = 1 << 20;
  const std::string path = absl::StrCat(folder, "/", name);
  std::string text(kLongest + 1, '\0');
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"),
                                                             std::fclose);
  if (file) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read ", path, ": ", std::strerror(errno)));
  }
  if (text.size() <= kLongest) return text;
  return absl::InvalidArgumentError(absl::StrCat(path, " is larger than 1 MiB"));
}

absl::StatusOr<std::string> RandomToken() {
  std::string bytes(16, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a random token");
  }
  return absl::BytesToHexString(bytes);
}

}  // namespace zerod
