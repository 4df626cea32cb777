// Who may call the coordinator, and whether the calls are encrypted. It knows no transport.

#ifndef ZEROD_RPC_ACCESS_H_
#define ZEROD_RPC_ACCESS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "rpc/endpoint.h"

namespace zerod {

inline constexpr char kViewerTokenVariable[] = "ZEROD_VIEWER_TOKEN";
// In the coordinator's folder of credentials.
inline constexpr char kCertificateFile[] = "cert.pem";
inline constexpr char kKeyFile[] = "key.pem";

// An operator is a viewer too. A worker is neither.
enum class Role { kViewer, kOperator, kWorker };

// Thread-safe once it is set up.
class Access {
 public:
  // `credentials` is a folder of cert.pem, key.pem, viewer.token, operator.token and worker.token,
  // with a token a line. If it is empty there is no TLS, kTokenVariable has every role, and
  // kViewerTokenVariable, if set, a viewer's. `insecure` turns TLS off, and allows any address.
  static absl::StatusOr<Access> Load(const std::string& credentials, bool insecure);

  void Grant(std::string token, Role role);
  // Unauthenticated for an unknown token, PermissionDenied for one of another role.
  absl::Status Check(std::string_view token, Role needed) const;
  // The same for the value of an "authorization" header: "Bearer TOKEN".
  absl::Status CheckHeader(std::string_view header, Role needed) const;

  // Parses an address to listen on. Beyond loopback that needs TLS, or `insecure`.
  absl::StatusOr<Address> ListenAddress(std::string_view address) const;

  bool tls() const { return !certificate_.empty(); }
  // With tls(): the PEM text, and the paths that it came from.
  const std::string& certificate() const { return certificate_; }
  const std::string& key() const { return key_; }
  std::string certificate_file() const;
  std::string key_file() const;

 private:
  struct Holder {
    std::string token;
    Role role = Role::kViewer;
  };

  absl::Status ReadTokens(Role role);

  std::string folder_;
  bool insecure_ = false;
  std::string certificate_;
  std::string key_;
  std::vector<Holder> holders_;
};

}  // namespace zerod

#endif  // ZEROD_RPC_ACCESS_H_
