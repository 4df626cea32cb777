#include "worker/rank/job/replica_state.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "engine/check.h"
#include "engine/torch_compat/plain_ops.h"
#include "host/host.h"
#include "storage/activity.h"
#include "storage/files.h"

namespace zerod {
namespace {

class MemorySink : public StateSink {
 public:
  explicit MemorySink(const Descriptor& memory) : memory_(memory) {}

  std::string name() const override { return "a replica"; }
  std::string location() const override { return "the workers' memory"; }
  bool is_memory() const override { return true; }

  void Open(Communicator& communicator, const CheckpointHeader& header) override {
    manifest_.header.step_state = header.step_state;
    if (communicator.rank() == 0) manifest_.header = header;
  }

  absl::StatusOr<std::string> Write(int rank, std::span<const ShardPiece> pieces) override {
    struct stat held{};
    int64_t growth = fstat(memory_.get(), &held) == 0 ? -held.st_size : 0;
    for (const ShardPiece& piece : pieces) growth += piece.size();
    if (growth > 0 && growth > SpareMemoryBytes())
      return absl::ResourceExhaustedError("its host is out of memory");
    int64_t size = 0;
    const auto append = [&](std::string_view bytes) {
      return WriteToMemoryFile(memory_, std::exchange(size, size + std::ssize(bytes)), bytes);
    };
    ZEROD_ASSIGN_OR_RETURN(manifest_.shards.emplace_back(), WriteShardBytes(rank, pieces, append));
    ZEROD_ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest_));
    const int64_t length = std::ssize(text);
    ZEROD_RETURN_IF_ERROR(append(absl::StrCat(text, AsBytes(std::span(&length, 1)))));
    return absl::StrCat(size);
  }

  absl::Status Commit(const CheckpointHeader& /*header*/,
                      std::span<const std::string> /*records*/) override {
    return absl::InternalError("only the coordinator commits a replica");
  }

 private:
  const Descriptor& memory_;
  Manifest manifest_;
};

class HoldersSource : public StateSource {
 public:
  HoldersSource(Communicator& communicator, const RankAssignment& assignment)
      : assignment_(assignment), replica_(assignment.replica.value()) {
    const PlainOps plain;
    const std::string label = "load " + HoldersSource::location();
    const int shards = static_cast<int>(replica_.shards.size());
    std::string own;
    absl::Status status;
    for (int shard = communicator.rank(); shard < shards && status.ok();
         shard += communicator.size())
      status = FromEither([&](bool other) { return AppendManifest(shard, other, own); });
    RequireWhole(communicator.FirstError(label, status));
    Manifest all;
    for (const std::string& texts : communicator.GatherStrings(label, own)) {
      for (const std::string_view text : absl::StrSplit(texts, '\0', absl::SkipEmpty())) {
        Manifest part = ValueOrThrow(DecodeManifest(text, label));
        if (all.shards.empty()) all.header = std::move(part.header);
        all.shards.push_back(std::move(part.shards.at(0)));
      }
    }
    std::ranges::sort(all.shards, {}, &StoredShard::rank);
    for (const bool other : {false, true}) {
      absl::StatusOr<Checkpoint> view = Checkpoint::Of(
          "replica", all, [this, other](int shard, int64_t offset, std::span<char> out) {
            return Get(shard, other, offset, out);
          });
      RequireWhole(view.status());
      views_.push_back(*std::move(view));
    }
  }

  std::string location() const override {
    return absl::StrCat("the replica of step ", assignment_.state.step);
  }
  const CheckpointHeader& header() const override { return views_[0].header(); }
  absl::Status Read(const std::string& tensor, const std::string& slot, int64_t offset,
                    std::span<char> out) const override {
    return FromEither(
        [&](bool other) { return views_[other ? 1 : 0].Read(tensor, slot, offset, out); });
  }

 private:
  static void RequireWhole(const absl::Status& status) {
    if (!status.ok()) throw DamagedCheckpointError(std::string(status.message()));
  }

  static absl::Status FromEither(absl::FunctionRef<absl::Status(bool other)> read) {
    absl::Status first = read(false);
    if (first.ok()) return first;
    absl::Status second = read(true);
    if (second.ok()) return second;
    return absl::DataLossError(first == second
                                   ? std::string(first.message())
                                   : absl::StrCat(first.message(), "; ", second.message()));
  }

  // From the shard's own worker, or with `other` from its partner's. If that one cannot be reached,
  // from the one that can.
  absl::Status Get(int shard, bool other, int64_t offset, std::span<char> out) const {
    const int partner = replica_.shards[shard].partner;
    absl::Status status =
        absl::DataLossError(absl::StrCat("both workers that held shard ", shard, " are gone"));
    for (const int holder : {other ? partner : shard, other ? shard : partner}) {
      if (replica_.shards[holder].worker_lost) continue;
      status = failures_[holder];
      if (!status.ok()) continue;
      ReplicaClient& client =
          clients_.try_emplace(holder, ClientOf(replica_.shards[holder], assignment_))
              .first->second;
      const Activity waiting;
      status = client.Get({replica_.generation, assignment_.state.step, shard}, offset, out);
      if (status.ok()) break;
      if (absl::IsUnavailable(status)) failures_[holder] = status;
    }
    return status;
  }

  // It is followed by a NUL.
  absl::Status AppendManifest(int shard, bool other, std::string& texts) const {
    int64_t length = 0;
    const int64_t end = replica_.shards[shard].bytes - static_cast<int64_t>(sizeof length);
    ZEROD_RETURN_IF_ERROR(Get(shard, other, end, AsWritableBytes(std::span(&length, 1))));
    const std::string name = absl::StrCat("shard ", shard);
    if (length < 0 || length > std::min(end, kMaxManifestBytes))
      return absl::DataLossError(name + " is damaged");
    std::string text(length, '\0');
    ZEROD_RETURN_IF_ERROR(Get(shard, other, end - length, text));
    ZEROD_ASSIGN_OR_RETURN(const Manifest manifest, DecodeManifest(text, name));
    if (manifest.header.step_state != assignment_.state || manifest.shards.size() != 1 ||
        manifest.shards[0].rank != shard)
      return absl::DataLossError(name + " is of another replica");
    texts.append(text).push_back('\0');
    return absl::OkStatus();
  }

  const RankAssignment& assignment_;
  const Replica& replica_;
  // By holder.
  mutable std::map<int, ReplicaClient> clients_;
  mutable std::map<int, absl::Status> failures_;
  std::vector<Checkpoint> views_;  // That prefer a shard's own worker, and its partner's.
};

}  // namespace

std::unique_ptr<StateSink> ReplicaSink(const Descriptor& memory) {
  return std::make_unique<MemorySink>(memory);
}

std::unique_ptr<StateSource> OpenReplica(Communicator& communicator,
                                         const RankAssignment& assignment) {
  return std::make_unique<HoldersSource>(communicator, assignment);
}

ReplicaClient ClientOf(const ReplicaShard& shard, const RankAssignment& assignment) {
  // By then the coordinator has noticed a worker that is frozen.
  return {{shard.store, shard.host.empty() ? assignment.coordinator_ip : shard.host},
          assignment.replica_key,
          2 * assignment.lease};
}

}  // namespace zerod
