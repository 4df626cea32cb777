#include "engine/comm/communicator.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/time/clock.h"
#include "core/seed.h"
#include "engine/check.h"
#include "engine/comm/tree_reduction.h"
#include "engine/torch_compat/plain_ops.h"
#include "zerod/error.h"

namespace zerod {
namespace {

constexpr int kAnnouncementTag = 0;

// What the lowest of some ranks wants to do, and then the lowest that wants something else. If
// there is none, both are the same.
struct Wish {
  int64_t rank;
  uint64_t hash;  // Of the collective's number and of its whole text.
  char text[240];
};
using Wishes = std::array<Wish, 2>;

Wishes& WishesIn(const at::Tensor& bytes) { return *static_cast<Wishes*>(bytes.data_ptr()); }

void MergeWishes(const at::Tensor& own, const at::Tensor& other) {
  std::array all = {WishesIn(own)[0], WishesIn(own)[1], WishesIn(other)[0], WishesIn(other)[1]};
  std::ranges::sort(all, {}, &Wish::rank);
  const auto differs =
      std::ranges::find_if(all, [&](const Wish& wish) { return wish.hash != all[0].hash; });
  WishesIn(own) = {all[0], differs == all.end() ? all[0] : *differs};
}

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
      streams_(streams ? std::move(streams) : std::make_shared<Streams>(of_device().device())),
      all_(Mesh(size(), 0).Owners()) {}

Collective Communicator::AllGather(std::string_view label, const at::Tensor& unsharded,
                                   const Group& group) {
  if (group.size() == 1) return {};
  return Start(label, unsharded, [&](Transport& transport, int tag) {
    const Group& members = group.empty() ? all_ : group;
    if (members == all_) {
      if (std::unique_ptr<Transfer> native = transport.StartAllGather(unsharded)) return native;
    }
    const auto parts = static_cast<int>(members.size());
    const at::Tensor own = Part(unsharded, PlaceIn(members, rank()), parts);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int i = 0; i < parts; ++i) {
      if (members[i] == rank()) continue;
      sends.push_back({members[i], own});
      receives.push_back({members[i], Part(unsharded, i, parts)});
    }
    return transport.Start(std::move(sends), std::move(receives), tag);
  });
}

Collective Communicator::AllToAll(std::string_view label, const at::Tensor& rows,
                                  const at::Tensor& received, const Group& group) {
  if (group.size() == 1) return {};
  return Start(label, rows, [&](Transport& transport, int tag) {
    const Group& members = group.empty() ? all_ : group;
    const auto others = static_cast<int>(members.size()) - 1;
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int i = 0; i <= others; ++i) {
      if (members[i] == rank()) continue;
      receives.push_back({members[i], Part(received, static_cast<int>(sends.size()), others)});
      sends.push_back({members[i], rows[i]});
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

Collective Communicator::Exchange(std::string_view label, std::vector<Message> sends,
                                  std::vector<Message> receives) {
  return Start(label, at::empty(1, at::device(device()).dtype(at::kByte)),
               [&](Transport& transport, int tag) {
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

void Communicator::TakeMaximum(std::string_view label, const at::Tensor& tensor) {
  const auto raise = [](at::Tensor value, const at::Tensor& other) {
    at::maximum_out(value, value, other);
  };
  Start(label, tensor, [&](Transport& transport, int tag) {
    return StartTreeReduction(transport, tensor, raise, tag);
  }).Wait();
}

void Communicator::TakeSum(std::string_view label, const at::Tensor& integers) {
  const auto add = [](const at::Tensor& value, const at::Tensor& other) { value.add_(other); };
  Start(label, integers, [&](Transport& transport, int tag) {
    return StartTreeReduction(transport, integers, add, tag);
  }).Wait();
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
  const uint64_t hash = DeriveSeed(0, full, {number});
  Wish wish{rank(), hash};
  full.copy(wish.text, sizeof(wish.text) - 1);
  const at::Tensor wishes = at::empty(sizeof(Wishes), at::kByte);
  WishesIn(wishes) = {wish, wish};

  collective.communicator_ = this;
  collective.number_ = number;
  collective.label_ = label;
  collective.start_ = absl::Now();
  try {
    unchecked_.push_back(
        {number, wishes, StartTreeReduction(*host_, wishes, MergeWishes, kAnnouncementTag)});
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
  const PlainOps plain;
  try {
    while (!unchecked_.empty() && unchecked_.front().number <= number) {
      const Announcement announcement = std::move(unchecked_.front());
      unchecked_.pop_front();
      announcement.transfer->Wait();
      const auto& [first, other] = WishesIn(announcement.wishes);
      if (first.hash == other.hash) continue;
      throw Error(
          c10::str("the ranks disagree on collective ", announcement.number, ": rank ", first.rank,
                   " wants to ", first.text, ", and rank ", other.rank, " wants to ", other.text,
                   ". All must make the same collective calls in the same order; at stage 3 "
                   "that includes running a unit."));
    }
  } catch (const Error& error) {
    RecordFailure(error);
    throw;
  }
}

}  // namespace zerod
