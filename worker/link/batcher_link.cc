#include "worker/link/batcher_link.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "host/clock.h"
#include "host/unix_socket.h"
#include "rpc/lease.h"
#include "rpc/tokens.h"

namespace zerod {

std::string BatcherName(const Endpoint& worker) {
  const std::string code = DeriveToken(worker.token, "batcher/" + worker.address);
  return "zerod-batcher-" + code.substr(code.size() - 16);
}

std::string BatcherProof(std::string_view token, std::string_view name, std::string_view nonce) {
  return DeriveToken(token, absl::StrCat("proof/", name, "/", nonce));
}

Descriptor ListenAsBatcher(const std::string& name) {
  Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const bool listens = AttachByName(listener, name, bind) && listen(listener.get(), SOMAXCONN) == 0;
  return listens ? std::move(listener) : Descriptor();
}

Descriptor ConnectToBatcher(const std::string& name, absl::Duration timeout) {
  Descriptor link(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  SetSocketTimeout(link, timeout);
  return AttachByName(link, name, connect) ? std::move(link) : Descriptor();
}

bool SendPacket(const Descriptor& socket, std::string_view packet) {
  return send(socket.get(), packet.data(), packet.size(), MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

std::string ReceivePacket(const Descriptor& socket) {
  const ssize_t size = TEMP_FAILURE_RETRY(recv(socket.get(), nullptr, 0, MSG_PEEK | MSG_TRUNC));
  std::string packet(size > 0 ? size : 0, '\0');
  return size > 0 && recv(socket.get(), packet.data(), packet.size(), 0) == size ? packet : "";
}

BatcherLink::BatcherLink(std::string name, std::string token, std::string scope,
                         absl::Duration interval)
    : name_(std::move(name)),
      token_(std::move(token)),
      scope_(std::move(scope)),
      interval_(interval) {}

bool BatcherLink::Connect() {
  if (socket_.valid()) return true;
  if (name_.empty() || SteadyNow() < next_attempt_) return false;
  // A batcher that is frozen must not use up the lease.
  socket_ = ConnectToBatcher(name_, 2 * interval_);
  if (!socket_.valid()) return false;
  const absl::StatusOr<std::string> nonce = RandomToken();
  if (nonce.ok() && SendPacket(socket_, *nonce + scope_) &&
      SecretsEqual(ReceivePacket(socket_), BatcherProof(token_, name_, *nonce)) &&
      SendPacket(socket_, token_)) {
    return true;
  }
  socket_ = Descriptor();
  next_attempt_ = SteadyNow() + Lease::WithInterval(interval_).first_back_off();
  return false;
}

std::optional<std::string> BatcherLink::Call(BatcherTag tag,
                                             const google::protobuf::MessageLite& request) {
  if (!Connect()) return std::nullopt;
  for (bool waits = SendPacket(socket_, static_cast<char>(tag) + request.SerializeAsString());
       waits;) {
    const std::string packet = ReceivePacket(socket_);
    const BatcherTag answer{packet[0]};
    if (answer == BatcherTag::kDone) return packet.substr(1);
    if (answer == BatcherTag::kRefused) return std::nullopt;
    waits = answer == BatcherTag::kWait;
  }
  socket_ = Descriptor();
  next_attempt_ = SteadyNow() + Lease::WithInterval(interval_).length;
  return std::nullopt;
}

std::optional<v1::ReportStepResponse> BatcherLink::Send(const v1::ReportStepRequest& report) {
  const std::optional<std::string> bytes = Call(BatcherTag::kReport, report);
  v1::ReportStepResponse response;
  return bytes && response.ParseFromString(*bytes) ? std::optional(std::move(response))
                                                   : std::nullopt;
}

}  // namespace zerod
