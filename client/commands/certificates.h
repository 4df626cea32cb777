// The TLS certificates that `zerod credentials` makes.

#ifndef ZEROD_CLIENT_COMMANDS_CERTIFICATES_H_
#define ZEROD_CLIENT_COMMANDS_CERTIFICATES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

// In PEM.
struct Certificates {
  std::string authority;  // What clients trust. Its key is gone, so it can sign nothing more.
  std::string certificate;
  std::string key;
};

// A new authority, and a server's certificate from it for `hosts`: names and IP addresses. One that
// is neither is an InvalidArgument error.
absl::StatusOr<Certificates> MakeCertificates(const std::vector<std::string>& hosts, int days);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_CERTIFICATES_H_
