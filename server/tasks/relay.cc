#include "server/tasks/relay.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace zerod {

absl::Status Relay::Put(const Chunk& chunk, Reply<v1::RelayChunkResponse> reply) {
  if (held_ && chunk.number() == held_->number()) {
    std::exchange(sender_, std::move(reply))(absl::AbortedError("the call was repeated"));
  } else if (chunk.number() >= 0 && chunk.number() < next_) {
    reply(v1::RelayChunkResponse());
  } else if (held_ || chunk.number() != next_) {
    return absl::FailedPreconditionError(absl::StrCat(
        "chunk ", chunk.number(), " came before the answer to chunk ", held_ ? next_ - 1 : next_));
  } else {
    ++next_;
    held_ = chunk;
    held_for_ = absl::ZeroDuration();
    sender_ = std::move(reply);
    Pass();
  }
  return absl::OkStatus();
}

void Relay::Take(Reply<Chunk> reply) {
  reader_ = std::move(reply);
  Pass();
}

void Relay::End(const absl::Status& status) {
  if (!end_) end_ = status.ok() ? EndOfStream() : status;
  if (held_ && !status.ok()) {
    held_.reset();
    std::exchange(sender_, nullptr)(absl::NotFoundError(status.message()));
  }
  Pass();
}

absl::Duration Relay::Tick(absl::Duration listened) {
  if (!held_) return absl::ZeroDuration();
  held_for_ += listened;
  return held_for_;
}

void Relay::Pass() {
  if (!reader_) return;
  if (held_) {
    std::exchange(reader_, nullptr)(*std::exchange(held_, std::nullopt));
    std::exchange(sender_, nullptr)(v1::RelayChunkResponse());
  } else if (end_) {
    std::exchange(reader_, nullptr)(*end_);
  }
}

}  // namespace zerod
