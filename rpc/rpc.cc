#include "rpc/rpc.h"

#include <openssl/crypto.h>

#include <functional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

namespace zerod {
namespace {

// gRPC's threads outlive main(). One that ends frees its OpenSSL state, which OpenSSL's clean-up at
// exit may be freeing too: https://github.com/grpc/grpc/issues/38539. Only OpenSSL's first
// initialisation can turn that clean-up off, so this comes before main().
[[maybe_unused]] const int kNoCleanUp = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const Endpoint& endpoint,
                                                                      const Address& address) {
  if (endpoint.insecure || (endpoint.credentials.empty() && address.loopback)) {
    return grpc::InsecureChannelCredentials();
  }
  if (endpoint.credentials.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", endpoint.address, "' is not on loopback: set ", kCredentialsVariable,
                     " to your folder of the cluster's credentials, or ", kInsecureVariable,
                     "=1 if it has no TLS"));
  }
  grpc::SslCredentialsOptions tls;
  ZEROD_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadCredential(endpoint.credentials, kCaFile));
  if (!absl::StrContains(tls.pem_root_certs, "-----BEGIN CERTIFICATE-----")) {
    return absl::InvalidArgumentError(
        absl::StrCat(endpoint.credentials, "/", kCaFile, " holds no certificate in PEM form"));
  }
  return grpc::SslCredentials(tls);
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, and a client drops a call whose headers pass 8 KiB.
  constexpr size_t kLongestMessage = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kLongestMessage))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// After a failed look-up, a channel waits for up to two minutes before the next, and no argument
// shortens that. A new channel looks at once.
class Connection::Channels {
 public:
  explicit Channels(std::function<std::shared_ptr<grpc::Channel>()> make)
      : make_(std::move(make)), channel_(make_()) {}

  std::shared_ptr<grpc::Channel> Current() {
    const absl::MutexLock lock(mutex_);
    if (channel_->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE &&
        absl::Now() - made_ > absl::Seconds(3)) {
      channel_ = make_();
      made_ = absl::Now();
    }
    return channel_;
  }

 private:
  const std::function<std::shared_ptr<grpc::Channel>()> make_;
  absl::Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  absl::Time made_ ABSL_GUARDED_BY(mutex_) = absl::Now();
};

std::shared_ptr<grpc::Channel> Connection::channel() const { return channels_->Current(); }

absl::StatusOr<Connection> Connection::Open(const Endpoint& endpoint) {
  ZEROD_ASSIGN_OR_RETURN(const Address address, ParseAddress(endpoint.address));
  ZEROD_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::ChannelCredentials> credentials,
                         Credentials(endpoint, address));
  grpc::ChannelArguments arguments;
  // Otherwise http_proxy and its like would send the calls, and the token, to the proxy.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A failed attempt of another Connection in this process must not delay this one.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A coordinator that was restarted is to be found again at once, not after gRPC's seconds.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 200);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Callers repeat what is safe to repeat. Both of these cost time in every call.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetMaxReceiveMessageSize(kMaxResponseBytes);
  if (!address.loopback) {
    // A host that has vanished closes no connection.
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * kKeepaliveMilliseconds);
    arguments.SetInt("grpc.http2.ping_timeout_ms", 2 * kKeepaliveMilliseconds);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  if (!endpoint.server_name.empty()) {
    arguments.SetSslTargetNameOverride(endpoint.server_name);
  } else if (endpoint.address.starts_with("localhost:")) {
    arguments.SetSslTargetNameOverride("localhost");
  }
  // With the other two schemes gRPC asks no DNS server.
  const char* scheme = "dns:///";
  if (address.numeric) scheme = address.host.starts_with('[') ? "ipv6:" : "ipv4:";
  const std::string target = absl::StrCat(scheme, address.host, ":", address.port);
  Connection connection;
  connection.channels_ = std::make_shared<Channels>([=, last = credentials]() mutable {
    last = Credentials(endpoint, address).value_or(last);  // The CA may have been renewed.
    return grpc::CreateCustomChannel(target, last, arguments);
  });
  connection.token_ = endpoint.token;
  return connection;
}

std::unique_ptr<grpc::ClientContext> Connection::NewContext(absl::Duration timeout) const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata(kAuthorizationHeader, "Bearer " + token_);
  if (timeout != absl::InfiniteDuration()) {
    context->set_deadline(std::chrono::system_clock::now() + absl::ToChronoMicroseconds(timeout));
  }
  return context;
}

}  // namespace zerod
