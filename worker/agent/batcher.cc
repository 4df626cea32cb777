#include "worker/agent/batcher.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <utility>

#include "host/clock.h"
#include "rpc/tokens.h"
#include "worker/link/batcher_link.h"

namespace zerod {
namespace {

constexpr size_t kMostPeers = 512;

}  // namespace

// gRPC's threads use its socket and its atomic flags.
struct Batcher::Peer {
  enum class Stage { kNew, kGreeted, kAdmitted };

  void Answer(BatcherTag tag, const std::string& response = "") const {
    // One that is too long must not leave the caller waiting.
    if (!SendPacket(socket, static_cast<char>(tag) + response)) Drop();
  }
  void Drop() const { shutdown(socket.get(), SHUT_RDWR); }
  bool MaySpeakFor(const v1::RankId& rank) const {
    return scope.empty() || scope == RankScope(rank);
  }

  const Descriptor socket;
  const absl::Duration since = SteadyNow();
  Stage stage = Stage::kNew;
  std::string scope;
  std::string token;
  bool reports = false;  // It is a rank's link for that.
  std::optional<v1::HeartbeatRequest> beat;
  std::optional<v1::ReportStepRequest> report;
  std::atomic<bool> waits = false;
  std::atomic<bool> beat_failed = false;
};

Batcher::Batcher(const Endpoint& worker, const Connection& connection, absl::Duration interval)
    : name_(BatcherName(worker)),
      token_(worker.token),
      streams_(connection),
      interval_(interval),
      stop_(eventfd(0, EFD_CLOEXEC)),
      thread_(&Batcher::Run, this) {}

Batcher::~Batcher() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
  for (const std::shared_ptr<Peer>& peer : peers_) peer->Drop();
}

void Batcher::Run() {
  Descriptor listener;
  for (absl::Duration due = SteadyNow();;) {
    const absl::Duration now = SteadyNow();
    const bool is_due = now >= due;
    SendReports(/*incomplete_too=*/is_due);
    if (is_due) {
      due = now + interval_;
      if (!listener.valid()) listener = ListenAsBatcher(name_);
      SendHeartbeats();
      for (const std::shared_ptr<Peer>& peer : peers_) {
        if (peer->waits) peer->Answer(BatcherTag::kWait);
        if (peer->stage != Peer::Stage::kAdmitted && now - peer->since > 2 * interval_)
          peer->Drop();
      }
    }
    std::vector<pollfd> awaited = {{stop_.get(), POLLIN}, {listener.get(), POLLIN}};
    for (const std::shared_ptr<Peer>& peer : peers_)
      awaited.push_back({peer->socket.get(), POLLIN});
    const timespec timeout = absl::ToTimespec(due - now);
    ppoll(awaited.data(), awaited.size(), &timeout, nullptr);
    if (awaited[0].revents != 0) return;
    for (size_t i = 0; i < peers_.size(); ++i) {
      if (awaited[i + 2].revents == 0 || Receive(*peers_[i])) continue;
      peers_[i]->Drop();
      peers_[i].reset();
    }
    std::erase(peers_, nullptr);
    if (awaited[1].revents == 0) continue;
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket.valid()) listener = Descriptor();  // It may be out of descriptors.
    if (socket.valid() && peers_.size() < kMostPeers)
      peers_.emplace_back(new Peer{std::move(socket)});
  }
}

bool Batcher::Receive(Peer& peer) const {
  const std::string packet = ReceivePacket(peer.socket);
  if (peer.stage == Peer::Stage::kNew) {
    if (packet.size() < kBatcherNonceBytes) return false;
    peer.stage = Peer::Stage::kGreeted;
    peer.scope = packet.substr(kBatcherNonceBytes);
    if (!peer.scope.empty() && !IsChildScope(peer.scope)) return false;
    peer.token = peer.scope.empty() ? token_ : DeriveToken(token_, peer.scope);
    return SendPacket(peer.socket,
                      BatcherProof(peer.token, name_, packet.substr(0, kBatcherNonceBytes)));
  }
  if (peer.stage == Peer::Stage::kGreeted) {
    peer.stage = Peer::Stage::kAdmitted;
    return SecretsEqual(packet, peer.token);
  }
  const BatcherTag tag{packet[0]};
  if (tag == BatcherTag::kReport) {
    peer.reports = peer.waits = true;
    return peer.report.emplace().ParseFromString(packet.substr(1)) &&
           peer.MaySpeakFor(peer.report->rank());
  }
  if (tag != BatcherTag::kHeartbeat || !peer.beat.emplace().ParseFromString(packet.substr(1)) ||
      !peer.MaySpeakFor(peer.beat->rank())) {
    return false;
  }
  peer.Answer(peer.beat_failed || *beats_pending_ ? BatcherTag::kRefused : BatcherTag::kDone);
  return true;
}

void Batcher::SendHeartbeats() {
  if (*beats_pending_) return;
  v1::BatchHeartbeatsRequest request;
  Peers senders;
  for (const std::shared_ptr<Peer>& peer : peers_) {
    if (!peer->beat) continue;
    *request.add_beats() = *std::exchange(peer->beat, std::nullopt);
    senders.push_back(peer);
  }
  if (senders.empty()) return;
  *beats_pending_ = true;
  streams_.beats.Call(std::move(request), [senders,
                                           pending = beats_pending_](const auto& response) {
    for (int i = 0; i < std::ssize(senders); ++i)
      senders[i]->beat_failed = !response.ok() || std::ranges::count(response->refused(), i) > 0;
    *pending = false;
  });
}

void Batcher::SendReports(bool incomplete_too) {
  // By scope, but for those whose reports have gone out.
  std::map<std::string_view, int> connected;
  std::map<std::pair<std::string_view, int64_t>, Peers> batches;  // By scope and step.
  for (const std::shared_ptr<Peer>& peer : peers_) {
    if (peer->reports && (peer->report || !peer->waits)) ++connected[peer->scope];
    if (peer->report) batches[{peer->scope, peer->report->report().step()}].push_back(peer);
  }
  for (const auto& [key, senders] : batches) {
    if (!incomplete_too && std::ssize(senders) < connected[key.first]) continue;
    v1::BatchReportsRequest request;
    for (const std::shared_ptr<Peer>& peer : senders)
      *request.add_reports() = *std::exchange(peer->report, std::nullopt);
    streams_.reports.Call(std::move(request), [senders](const auto& response) {
      const std::string answer = response.ok() ? response->answer().SerializeAsString() : "";
      for (const std::shared_ptr<Peer>& peer : senders) {
        peer->waits = false;
        peer->Answer(response.ok() ? BatcherTag::kDone : BatcherTag::kRefused, answer);
      }
    });
  }
}

}  // namespace zerod
