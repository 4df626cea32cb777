// Who may call the coordinator, and whether the calls are encrypted. It knows no transport.

#ifndef ZEROD_RPC_ACCESS_H_
#define ZEROD_RPC_ACCESS_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/endpoint.h"

namespace zerod {

inline constexpr char kViewerTokenVariable[] = "ZEROD_VIEWER_TOKEN";
// In the coordinator's folder of credentials.
inline constexpr char kCertificateFile[] = "cert.pem";
inline constexpr char kKeyFile[] = "key.pem";

enum class Role {
  kStranger,  // Perhaps one of the users that the coordinator has in its store.
  kViewer,
  kOperator,
  kAdministrator,
  kWorker,
  kChild,  // A worker's rank or task.
  kAll,    // The one token of a coordinator that has no credentials.
};

// Who makes a call.
struct Principal {
  Role role = Role::kAll;
  std::string name;
  std::string scope;       // With kChild. See rpc/tokens.h.
  std::string token_hash;  // With kStranger.
};

inline bool IsAdministrator(const Principal& caller) {
  return caller.role == Role::kAdministrator || caller.role == Role::kAll;
}

// The coordinator's credentials, as they were when it read them.
class Access {
 public:
  // `credentials` is a folder of cert.pem, key.pem, viewer.token, operator.token and worker.token,
  // with a token a line. If it is empty there is no TLS, kTokenVariable has every role, and
  // kViewerTokenVariable, if set, a viewer's. `insecure` turns TLS off, and allows any address.
  static absl::StatusOr<Access> Load(const std::string& credentials, bool insecure);
  absl::StatusOr<Access> LoadAgain() const { return Load(folder_, insecure_); }

  // Takes the value of an "authorization" header: "Bearer TOKEN".
  Principal Identify(std::string_view header) const;

  // Parses an address to listen on. Beyond loopback that needs TLS, or `insecure`.
  absl::StatusOr<Address> ListenAddress(std::string_view address) const;

  bool tls() const { return !certificate_.empty(); }
  // With tls(): the PEM text, and the paths that it came from.
  const std::string& certificate() const { return certificate_; }
  const std::string& key() const { return key_; }
  std::string certificate_file() const;
  std::string key_file() const;

  bool operator==(const Access&) const = default;

 private:
  struct Holder {
    std::string token;
    Role role = Role::kViewer;
    std::string name;

    bool operator==(const Holder&) const = default;
  };

  absl::Status ReadTokens(std::string_view name, Role role);

  std::string folder_;
  bool insecure_ = false;
  std::string certificate_;
  std::string key_;
  std::vector<Holder> holders_;
};

// Credentials that follow their files. Thread-safe, but only one thread may call Reload().
class LiveAccess {
 public:
  explicit LiveAccess(Access access) : current_(std::make_shared<Access>(std::move(access))) {}

  std::shared_ptr<const Access> current() const;
  // Files that are wrong, as while they are replaced one by one, leave the old ones in force.
  // Returns a line for the log, if there is anything new to say.
  std::string Reload();

 private:
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Access> current_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_;
};

}  // namespace zerod

#endif  // ZEROD_RPC_ACCESS_H_
