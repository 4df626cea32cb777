#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "tests/fuzz/targets.h"
#include "worker/replicas/replica_store.h"

namespace zerod::fuzz {
namespace {

constexpr char kLeaseKey[] = "key";
constexpr int64_t kLeasedGeneration = 1;

// A byte that spoils the proof unless it is 0, and then all that a rank sends. A put has no use for
// `offset`, so here that chooses to send the shard as a descriptor.
std::vector<std::string> ReplicaSeeds() {
  const auto bytes = [](const ReplicaRequest& request) {
    return std::string(AsBytes(std::span(&request, 1)));
  };
  using enum ReplicaRequest::Kind;
  return {absl::StrCat(std::string(1, '\0'), bytes({kPut, 0, 1, 1, 0, 0, 5}), "first",
                       bytes({kPut, 0, 1, 2, 1, 1, 6}), "second", bytes({kGet, 0, 1, 1, 0, 1, 4}),
                       bytes({kPut, 0, 1, 3, 1, 0, 3}), "3rd", bytes({kGet, 0, 1, 2, 0, 0, 6}),
                       bytes({kGet, 0, 1, 3, 0, 0, 4}), bytes({kGet, 0, 1, 3, 0, 0, 3}))};
}

// Sends requests, and compares each reply with what a plain map would answer.
class CheckedRank {
 public:
  explicit CheckedRank(const std::string& store)
      : store_(store), wire_(Wire::Connect(store, "127.0.0.1", absl::Minutes(1)).value()) {}

  absl::Status Prove(char fault) {
    Nonce nonce{};
    Require(wire_.Receive(nonce).ok(), "a store sends a nonce");
    Nonce proof = Proof(kLeaseKey, store_, nonce);
    proof.back() ^= fault;
    Send(AsBytes(std::span(proof)));
    return Expect(fault == 0 ? absl::StatusCode::kOk : absl::StatusCode::kPermissionDenied);
  }

  // After an error, the connection is of no more use.
  absl::Status Put(const ReplicaRequest& request, std::string_view shard) {
    const bool shares = request.offset != 0;
    const Descriptor memory = NewMemoryFile().value();
    Require(WriteToMemoryFile(memory, 0, shard).ok(), "the shard is written");
    Send(AsBytes(std::span(&request, 1)), shares ? memory.get() : -1);
    if (!shares) Send(shard);
    if (request.slot < 0 || request.slot > 1 || request.step < 1 || request.bytes < 0)
      return Expect(absl::StatusCode::kInvalidArgument);
    if (request.generation != kLeasedGeneration) return Expect(absl::StatusCode::kAborted);
    if (std::ssize(shard) < request.bytes) return absl::InvalidArgumentError("it is cut short");
    shards_[{request.shard, request.slot}] = {request.step, shard};
    return Expect(absl::StatusCode::kOk);
  }

  absl::Status Get(const ReplicaRequest& request) {
    Send(AsBytes(std::span(&request, 1)));
    for (const int slot : {1, 0}) {
      const auto [step, shard] = shards_[{request.shard, slot}];
      if (step == 0 || step != request.step || request.generation != kLeasedGeneration) continue;
      const uint64_t offset = request.offset;
      const uint64_t count = request.bytes;
      if (offset > shard.size() || count > shard.size() - offset)
        return Expect(absl::StatusCode::kOutOfRange);
      ZEROD_RETURN_IF_ERROR(Expect(absl::StatusCode::kOk));
      std::string got(count, '\0');
      Require(wire_.Receive(got).ok() && got == shard.substr(offset, count),
              "a shard comes back as it was put");
      return absl::OkStatus();
    }
    return Expect(absl::StatusCode::kNotFound);
  }

 private:
  // A store that refuses stops reading, and its reply says why.
  void Send(std::string_view bytes, int attached = -1) {
    wire_.Send(bytes, attached).IgnoreError();
  }

  absl::Status Expect(absl::StatusCode code) {
    ReplicaReply reply;
    Require(wire_.Receive(AsWritableBytes(std::span(&reply, 1))).ok() &&
                reply.code == static_cast<int64_t>(code),
            "the reply is " + absl::StatusCodeToString(code));
    return {code, "the store refuses"};
  }

  std::string store_;
  Wire wire_;
  // For a shard and a slot, the step and the bytes.
  std::map<std::pair<int32_t, int64_t>, std::pair<int64_t, std::string_view>> shards_;
};

absl::Status RunReplicas(std::string_view input) {
  const auto take = [&input](size_t count) {
    const std::string_view taken = input.substr(0, count);
    input.remove_prefix(taken.size());
    return taken;
  };
  if (input.empty()) return absl::InvalidArgumentError("no proof");
  // Each input has its own, so that a finding replays.
  const std::unique_ptr<ReplicaStore> store =
      ReplicaStore::Start(/*only_loopback=*/true, [](const std::string&) {}).value();
  v1::ReplicaLease lease;
  lease.set_key(kLeaseKey);
  lease.set_generation(kLeasedGeneration);
  store->Keep({lease});

  CheckedRank rank(store->name());
  ZEROD_RETURN_IF_ERROR(rank.Prove(take(1)[0]));
  for (ReplicaRequest request; input.size() >= sizeof request;) {
    take(sizeof request).copy(reinterpret_cast<char*>(&request), sizeof request);
    if (request.kind == ReplicaRequest::Kind::kPut) {
      ZEROD_RETURN_IF_ERROR(rank.Put(request, take(request.bytes)));
    } else {
      rank.Get(request).IgnoreError();
    }
  }
  return absl::OkStatus();
}

}  // namespace

const Target kReplicas = {"replicas", ReplicaSeeds, RunReplicas};

}  // namespace zerod::fuzz
