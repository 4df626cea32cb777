#include "engine/comm/communicator.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/time/clock.h"
#include "core/seed.h"
#include "engine/check.h"
#include "engine/torch_compat/plain_ops.h"
#include "zerod/error.h"

namespace zerod {
namespace {

constexpr int kAnnouncementTag = 0;
constexpr int64_t kAnnouncementBytes = 256;

at::Tensor Part(const at::Tensor& unsharded, int index, int parts) {
  const int64_t length = unsharded.numel() / parts;
  return unsharded.view(-1).narrow(0, index * length, length);
}

char* Chars(const at::Tensor& bytes) { return static_cast<char*>(bytes.data_ptr()); }

}  // namespace

void Collective::Wait() {
  if (const std::unique_ptr<Transfer> transfer = std::move(transfer_)) {
    communicator_->Finish(*this, *transfer);
  }
}

Communicator::Communicator(std::unique_ptr<Transport> host, std::unique_ptr<Transport> device,
                           std::shared_ptr<Streams> streams)
    : host_(std::move(host)),
      device_(std::move(device)),
      streams_(streams ? std::move(streams) : std::make_shared<Streams>(of_device().device())) {}

Collective Communicator::AllGather(std::string_view label, const at::Tensor& unsharded) {
  return Start(label, unsharded, [&](Transport& transport, int tag) {
    if (std::unique_ptr<Transfer> native = transport.StartAllGather(unsharded)) return native;
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      sends.push_back({peer, Part(unsharded, rank(), size())});
      receives.push_back({peer, Part(unsharded, peer, size())});
    }
    return transport.Start(std::move(sends), std::move(receives), tag);
  });
}

Collective Communicator::AllToAll(std::string_view label, const at::Tensor& rows,
                                  const at::Tensor& received) {
  return Start(label, rows, [&](Transport& transport, int tag) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      sends.push_back({peer, rows[peer]});
      receives.push_back({peer, Part(received, peer < rank() ? peer : peer - 1, size() - 1)});
    }
    return transport.Start(std::move(sends), std::move(receives), tag);
  });
}

Collective Communicator::ReduceScatter(std::string_view label, const at::Tensor& unsharded) {
  TORCH_CHECK(has_reduce_scatter() && unsharded.device() == device());
  return Start(label, unsharded,
               [&](Transport& transport, int) { return transport.StartReduceScatter(unsharded); });
}

Collective Communicator::Broadcast(std::string_view label, const at::Tensor& tensor, int root) {
  return Start(c10::str(label, " from rank ", root), tensor, [&](Transport& transport, int tag) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    if (rank() != root) receives.push_back({root, tensor});
    for (int peer = 0; peer < size() && rank() == root; ++peer) {
      if (peer != root) sends.push_back({peer, tensor});
    }
    return transport.Start(std::move(sends), std::move(receives), tag);
  });
}

at::Tensor Communicator::GatherCopies(std::string_view label, const at::Tensor& tensor) {
  const PlainOps plain;
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.insert(shape.begin(), size());
  at::Tensor copies = at::empty(shape, tensor.options().device(PlaceOf(tensor)));
  copies[rank()].copy_(tensor);
  AllGather(label, copies).Wait();
  return copies.to(tensor.device());
}

std::vector<std::string> Communicator::GatherStrings(std::string_view label,
                                                     std::string_view text) {
  const PlainOps plain;
  const at::Tensor lengths =
      GatherCopies(label, at::scalar_tensor(static_cast<int64_t>(text.size()), at::kLong));
  const at::Tensor padded = at::zeros(lengths.max().item<int64_t>(), at::kByte);
  std::ranges::copy(text, Chars(padded));
  const at::Tensor texts = GatherCopies(label, padded);
  std::vector<std::string> result;
  result.reserve(size());
  for (int peer = 0; peer < size(); ++peer) {
    result.emplace_back(Chars(texts[peer]), lengths[peer].item<int64_t>());
  }
  return result;
}

absl::Status Communicator::FirstError(std::string_view label, const absl::Status& status) {
  const std::vector<std::string> all =
      GatherStrings(label, c10::str(static_cast<char>(status.code()), status.message()));
  for (int peer = 0; peer < size(); ++peer) {
    if (const auto code = static_cast<absl::StatusCode>(all[peer][0]);
        code != absl::StatusCode::kOk) {
      return {code, c10::str(all[peer].substr(1), " (rank ", peer, ")")};
    }
  }
  return absl::OkStatus();
}

Collective Communicator::Start(std::string_view label, const at::Tensor& tensor,
                               const Starter& start) {
  if (failure_) std::rethrow_exception(failure_);
  const bool on_host = tensor.is_cpu();
  ZEROD_REQUIRE(on_host || tensor.device() == device(), "cannot ", label, " on ", tensor.device(),
                ": this rank's device is ", device());
  Collective collective;
  if (size() == 1) return collective;

  const PlainOps plain;
  {
    const std::scoped_lock lock(label_mutex_);
    label_ = label;
    ++started_;
  }
  const int64_t number = started_;
  const std::string full = c10::str(label, " (", tensor.numel(), " of ", tensor.dtype(),
                                    on_host ? ")" : ", on the device)");
  // A hash of the whole text follows as much of it as fits.
  const uint64_t hash = DeriveSeed(0, full, {number});
  const at::Tensor texts = at::zeros({size(), kAnnouncementBytes}, at::kByte);
  char* own = Chars(texts[rank()]);
  full.copy(own, kAnnouncementBytes - sizeof(hash) - 1);
  std::memcpy(own + kAnnouncementBytes - sizeof(hash), &hash, sizeof(hash));

  std::vector<Message> text_sends;
  std::vector<Message> text_receives;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    text_sends.push_back({peer, texts[rank()]});
    text_receives.push_back({peer, texts[peer]});
  }

  collective.communicator_ = this;
  collective.number_ = number;
  collective.label_ = label;
  collective.start_ = absl::Now();
  try {
    unchecked_.push_back(
        {number, texts,
         host_->Start(std::move(text_sends), std::move(text_receives), kAnnouncementTag)});
    if (!on_host) RequireAgreementUpTo(number);
    const int tag = static_cast<int>(hash >> 33) | 1;
    collective.transfer_ =
        tensor.numel() == 0 ? host_->Start({}, {}, tag) : start(on_host ? *host_ : *device_, tag);
  } catch (const PeerLostError& error) {
    // The peer may have left because of a disagreement that this rank has yet to look at.
    if (RecordFailure(error)) RequireAgreementUpTo(number);
    throw;
  }
  return collective;
}

void Communicator::Finish(const Collective& collective, Transfer& transfer) {
  if (failure_) std::rethrow_exception(failure_);
  const PlainOps plain;
  const absl::Time start = absl::Now();
  try {
    RequireAgreementUpTo(collective.number_);
    transfer.Wait();
  } catch (const PeerLostError& error) {
    RecordFailure(error);
    throw;
  }
  waited_nanoseconds_ += absl::ToInt64Nanoseconds(absl::Now() - start);
  timeline_.Record(Timeline::Kind::kWait, "wait to " + collective.label_, start);
  timeline_.Record(Timeline::Kind::kCollective, collective.label_, collective.start_);
}

bool Communicator::RecordFailure(const Error& error) {
  const bool is_first = !std::exchange(failure_, std::current_exception());
  if (is_first && dynamic_cast<const PeerLostError*>(&error) != nullptr) {
    lost_peer_ = true;
    of_device().Abort();
  }
  return is_first;
}

void Communicator::RequireAgreementUpTo(int64_t number) {
  try {
    for (; !unchecked_.empty() && unchecked_.front().number <= number; unchecked_.pop_front()) {
      unchecked_.front().transfer->Wait();
      RequireAgreement(unchecked_.front());
    }
  } catch (const Error& error) {
    RecordFailure(error);
    throw;
  }
}

void Communicator::RequireAgreement(const Announcement& announcement) const {
  const char* first = Chars(announcement.texts);
  for (int peer = 1; peer < size(); ++peer) {
    const char* other = first + peer * kAnnouncementBytes;
    if (std::memcmp(first, other, kAnnouncementBytes) == 0) continue;
    throw Error(c10::str("the ranks disagree on collective ", announcement.number,
                         ": rank 0 wants to ", first, ", and rank ", peer, " wants to ", other,
                         ". All must make the same collective calls in the same order; at stage 3 "
                         "that includes running a unit."));
  }
}

}  // namespace zerod
