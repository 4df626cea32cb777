#include "worker/replicas/replica_store.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "host/host.h"
#include "rpc/endpoint.h"
#include "rpc/tokens.h"
#include "storage/files.h"

namespace zerod {
namespace {

constexpr int kMostStrangers = 256;            // Connections that have yet to show a key.
constexpr int64_t kReceivedBytes = 256 << 10;  // At a time, so that they stay in the cache.

absl::Status Answer(const Wire& wire, absl::StatusCode code) {
  const ReplicaReply reply{static_cast<int64_t>(code)};
  return wire.Send(AsBytes(std::span(&reply, 1)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ReplicaStore>> ReplicaStore::Start(
    bool only_loopback, std::function<void(const std::string&)> on_put) {
  std::unique_ptr<ReplicaStore> store(new ReplicaStore());
  int port = 0;
  ZEROD_ASSIGN_OR_RETURN(store->listeners_[0], Wire::ListenOnTcp(only_loopback, port));
  ZEROD_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  store->name_ = absl::StrCat(port, "-", random.substr(0, 16));
  ZEROD_ASSIGN_OR_RETURN(store->listeners_[1], Wire::ListenOnHost(store->name_));
  store->on_put_ = std::move(on_put);
  store->acceptor_ = std::thread(&ReplicaStore::Accept, store.get());
  return store;
}

ReplicaStore::~ReplicaStore() {
  shutdown(listeners_[0].get(), SHUT_RDWR);
  if (acceptor_.joinable()) acceptor_.join();
  for (const Caller& caller : callers_) caller.wire.Shutdown();
  callers_.clear();
}

void ReplicaStore::Keep(std::vector<v1::ReplicaLease> leases) {
  const absl::MutexLock lock(mutex_);
  leases_ = std::move(leases);
  for (auto shard = shards_.begin(); shard != shards_.end();)
    shard = IsLeased(shard->first, shard->second.step) ? std::next(shard) : shards_.erase(shard);
}

bool ReplicaStore::IsLeased(const Place& place, int64_t step) const {
  return std::ranges::any_of(leases_, [&](const v1::ReplicaLease& lease) {
    return lease.key() == std::get<0>(place) && lease.generation() == std::get<1>(place) &&
           (lease.step() == 0 || lease.step() == step);
  });
}

void ReplicaStore::Accept() {
  while (true) {
    pollfd waits[] = {{listeners_[0].get(), POLLIN}, {listeners_[1].get(), POLLIN}};
    if (poll(waits, std::size(waits), -1) < 0) continue;
    if ((waits[0].revents & POLLHUP) != 0) return;
    Descriptor socket(
        accept4(waits[waits[1].revents != 0 ? 1 : 0].fd, nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket.valid()) absl::SleepFor(kRetryPause);  // It may be out of descriptors.
    const absl::MutexLock lock(mutex_);
    callers_.remove_if([](const Caller& caller) { return caller.left; });
    if (!socket.valid()) continue;
    // The oldest stranger makes way, so idle connections cannot shut a rank out.
    const auto is_stranger = [](const Caller& caller) { return !caller.admitted; };
    if (std::ranges::count_if(callers_, is_stranger) >= kMostStrangers) {
      Caller& oldest = *std::ranges::find_if(callers_, is_stranger);
      oldest.wire.Shutdown();
      oldest.admitted = true;
    }
    Caller& caller = callers_.emplace_back(Caller{Wire(std::move(socket))});
    caller.thread = std::jthread([this, &caller] {
      Serve(caller).IgnoreError();  // The rank reports it.
      caller.wire.Shutdown();
      const absl::MutexLock lock(mutex_);
      caller.left = true;
    });
  }
}

absl::Status ReplicaStore::Serve(Caller& caller) {
  ZEROD_ASSIGN_OR_RETURN(const v1::ReplicaLease job, Admit(caller));
  while (true) {
    ReplicaRequest request;
    Descriptor attached;
    ZEROD_RETURN_IF_ERROR(caller.wire.Receive(AsWritableBytes(std::span(&request, 1)), &attached));
    if (request.kind != ReplicaRequest::Kind::kPut) {
      ZEROD_RETURN_IF_ERROR(Get(caller.wire, job.key(), request));
      continue;
    }
    absl::Status status = Put(caller.wire, job.key(), request, std::move(attached));
    ZEROD_RETURN_IF_ERROR(Answer(caller.wire, status.code()));
    if (!status.ok()) return status;
    on_put_(job.job_id());
  }
}

absl::StatusOr<v1::ReplicaLease> ReplicaStore::Admit(Caller& caller) {
  ZEROD_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  Nonce nonce{};
  Nonce proof{};
  random.copy(nonce.data(), nonce.size());
  caller.wire.SetTimeout(absl::Seconds(30));
  ZEROD_RETURN_IF_ERROR(caller.wire.Send(AsBytes(std::span(nonce))));
  ZEROD_RETURN_IF_ERROR(caller.wire.Receive(proof));
  caller.wire.SetTimeout(absl::ZeroDuration());
  absl::StatusOr<v1::ReplicaLease> job = absl::PermissionDeniedError("");
  {
    const absl::MutexLock lock(mutex_);
    for (const v1::ReplicaLease& lease : leases_) {
      const Nonce right = Proof(lease.key(), name_, nonce);
      if (SecretsEqual(AsBytes(std::span(right)), AsBytes(std::span(proof)))) job = lease;
    }
    caller.admitted = true;
  }
  ZEROD_RETURN_IF_ERROR(Answer(caller.wire, job.status().code()));
  return job;
}

absl::Status ReplicaStore::Put(const Wire& wire, const std::string& key,
                               const ReplicaRequest& request, Descriptor attached) {
  if (request.slot < 0 || request.slot > 1 || request.step < 1 || request.bytes < 0)
    return absl::InvalidArgumentError("");
  const Place place{key, request.generation, request.shard, request.slot};
  const auto store = [&](Shard shard) -> absl::StatusOr<Shard> {
    const absl::MutexLock lock(mutex_);
    // Only a generation that runs may write.
    if (!IsLeased(place, /*step=*/0)) return absl::AbortedError("");
    return std::exchange(shards_[place], std::move(shard));
  };
  if (attached.valid()) {
    return store({std::make_shared<Descriptor>(std::move(attached)), request.step, request.bytes})
        .status();
  }
  // The slot's memory is used again, since new pages cost more than the copy.
  ZEROD_ASSIGN_OR_RETURN(Shard shard, store({}));
  if (request.bytes - shard.bytes > SpareMemoryBytes()) return absl::ResourceExhaustedError("");
  if (!shard.memory) {
    ZEROD_ASSIGN_OR_RETURN(Descriptor memory, NewMemoryFile());
    shard.memory = std::make_shared<Descriptor>(std::move(memory));
  }
  std::string piece;
  for (int64_t offset = 0; offset < request.bytes; offset += kReceivedBytes) {
    piece.resize(std::min(kReceivedBytes, request.bytes - offset));
    ZEROD_RETURN_IF_ERROR(wire.Receive(piece));
    ZEROD_RETURN_IF_ERROR(WriteToMemoryFile(*shard.memory, offset, piece));
  }
  return store({shard.memory, request.step, request.bytes}).status();
}

absl::Status ReplicaStore::Get(const Wire& wire, const std::string& key,
                               const ReplicaRequest& request) {
  Shard found;
  {
    const absl::MutexLock lock(mutex_);
    for (const int slot : {0, 1}) {
      const auto shard = shards_.find({key, request.generation, request.shard, slot});
      if (shard != shards_.end() && shard->second.step == request.step) found = shard->second;
    }
  }
  if (!found.memory) return Answer(wire, absl::StatusCode::kNotFound);
  if (request.offset < 0 || request.bytes < 0 || request.offset > found.bytes - request.bytes)
    return Answer(wire, absl::StatusCode::kOutOfRange);
  ZEROD_RETURN_IF_ERROR(Answer(wire, absl::StatusCode::kOk));
  return wire.SendFile(found.memory->get(), request.offset, request.bytes);
}

}  // namespace zerod
