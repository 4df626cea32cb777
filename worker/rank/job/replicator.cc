#include "worker/rank/job/replicator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/number_text.h"
#include "core/replica_plan.h"
#include "core/status_macros.h"
#include "engine/check.h"
#include "host/clock.h"
#include "host/environment.h"
#include "host/host.h"
#include "rpc/lease.h"
#include "worker/rank/job/replica_state.h"
#include "worker/rank/link/peer_address.h"

namespace zerod {
namespace {

// To start a generation takes a few seconds in any case.
constexpr absl::Duration kShortestAutoInterval = absl::Seconds(10);
constexpr double kGuessedBytesPerSecond = 1e9;

}  // namespace

Replicator::Replicator(CoordinatorLink& link, const World& world, const StateView& view)
    : link_(link),
      assignment_(link.assignment()),
      on_cpu_(world.device().is_cpu()),
      own_{.store = Variable(kReplicaStoreVariable),
           .host = ValueOrThrow(OwnAddress(assignment_)),
           .bytes = StateSave::CountBytes(view)},
      step_(assignment_.state.step),
      started_(SteadyNow()),
      cost_(absl::Seconds(static_cast<double>(own_.bytes) / kGuessedBytesPerSecond)) {
  std::vector<ReplicaShard> shards;
  std::vector<int64_t> sizes;
  std::vector<std::string> hosts;
  for (const std::string& line : world.communicator().GatherStrings(
           "choose partners",
           absl::StrCat(own_.store, " ", own_.host, " ", own_.bytes, " ", HostName()))) {
    const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 3));
    shards.push_back({words[0], words[1]});
    sizes.push_back(std::stoll(words[2]));
    hosts.push_back(words[3]);
  }
  own_.partner = ChoosePartners(hosts)[world.rank()];
  holders_.push_back(ClientOf(own_, assignment_));
  if (world.size() > 1) holders_.push_back(ClientOf(shards[own_.partner], assignment_));
  host_bytes_ = ReplicaBytesOn(hosts[world.rank()], hosts, sizes);
  ranks_on_host_ = std::ranges::count(hosts, hosts[world.rank()]);
  if (own_.store.empty()) {
    obstacle_ = "a worker is too old for them";
  } else if (std::ranges::any_of(view.ranges, &FlatArray::on_disk, &StateView::Range::data)) {
    obstacle_ = "the state is offloaded to disk";
  } else if (world.size() == 1 && assignment_.job.replicate_every == kReplicateAuto) {
    obstacle_ = "there is no other worker";
  }
}

// After the first backward, when the training has shown what it needs itself.
std::string Replicator::FindObstacle() const {
  // The first update may yet touch the optimizer's state.
  const int64_t coming = PeakResidentBytes() - ResidentBytes() + own_.bytes;
  // The replica that was loaded will make way.
  const int64_t spare =
      SpareMemoryBytes() - ranks_on_host_ * coming + (assignment_.replica ? host_bytes_ / 2 : 0);
  const double share = assignment_.job.replicate_every == kReplicateAuto ? kAutoMemoryShare : 1;
  if (static_cast<double>(host_bytes_) <= share * static_cast<double>(spare)) return "";
  return absl::StrCat("memory is short on ", HostName(), ", where they would take ",
                      ShortCount(host_bytes_), "B of the ", ShortCount(std::max<int64_t>(spare, 0)),
                      "B that are spare");
}

ReplicaOffer Replicator::Offer(int64_t step) {
  if (!obstacle_) obstacle_ = FindObstacle();
  const int64_t every = assignment_.job.replicate_every;
  if (outcome_.valid() &&
      (every > 0 ? step - step_ >= every
                 : outcome_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)) {
    Await();
  }
  const absl::Duration now = SteadyNow();
  // The replica that was loaded may have lost a holder, or be on workers that want to leave.
  const bool renews = assignment_.replica && step_ == assignment_.state.step;
  const bool is_time =
      every > 0 ? step - step_ >= every
                : now - started_ >= std::max(kShortestAutoInterval, cost_ / kAutoTimeShare);
  return {*obstacle_, !outcome_.valid() && now >= not_before_ && (renews || is_time)};
}

void Replicator::Start(EngineState& state, SaveRequest request, std::function<void()> on_whole) {
  Await();
  started_ = SteadyNow();
  step_ = state.step_state().step;
  if (!memory_[slot_].valid()) memory_[slot_] = ValueOrThrow(NewMemoryFile());
  save_ = state.StartSave(ReplicaSink(memory_[slot_]), std::move(request));
  cost_ = SteadyNow() - started_;
  outcome_ = std::async(std::launch::async, [this, on_whole = std::move(on_whole)] {
    const absl::StatusOr<ReplicaShard> shard = Distribute(*save_);
    const absl::Duration busy = SteadyNow() - started_;
    // If the generation has ended, the training finds out by itself.
    const bool whole = link_.ReportReplica(step_, shard).value_or(false);
    if (whole) on_whole();
    return Outcome{whole, busy};
  });
}

absl::StatusOr<ReplicaShard> Replicator::Distribute(StateSave& save) {
  ZEROD_ASSIGN_OR_RETURN(const std::string size, save.AwaitRecord());
  ReplicaShard shard = own_;
  shard.bytes = std::stoll(size);
  for (ReplicaClient& holder : holders_) {
    ZEROD_RETURN_IF_ERROR(holder.Put({assignment_.generation, step_, assignment_.rank}, slot_,
                                     memory_[slot_], shard.bytes));
  }
  return shard;
}

void Replicator::Await() {
  if (!outcome_.valid()) return;
  const Outcome outcome = outcome_.get();
  save_.reset();
  if (on_cpu_) cost_ += outcome.busy;  // The copy and the training share the cores.
  if (outcome.whole) {
    slot_ = 1 - slot_;
  } else {
    not_before_ = SteadyNow() + Lease{assignment_.lease}.first_back_off();
  }
}

}  // namespace zerod
