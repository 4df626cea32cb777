#include "server/jobs/scheduler.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

namespace zerod {
namespace {

using State = Claim::State;

class Allotment {
 public:
  Allotment(std::span<const Claim> claims, std::span<const int> holders,
            std::span<const int> doubts)
      : claims_(claims),
        holders_(holders),
        owners_(holders.begin(), holders.end()),
        promised_(holders.size()),
        shares_(claims.size()) {
    // A job takes the workers that the others can do without.
    std::vector<int> demand(holders.size());
    for (int job = 0; job < jobs(); ++job) {
      const Claim& claim = claims_[job];
      shares_[job].usable = static_cast<int>(std::ranges::count(claim.usable, true));
      if (claim.state == State::kRunning || !CanRun(job)) continue;
      for (int worker = 0; worker < workers(); ++worker) demand[worker] += claim.usable[worker];
    }
    for (int worker = 0; worker < workers(); ++worker) {
      if (holders[worker] == kNoJob) free_.push_back(worker);
    }
    std::ranges::stable_sort(free_, {}, [&](int worker) {
      return std::pair(doubts.empty() ? 0 : doubts[worker], demand[worker]);
    });
  }

  std::vector<Share> Run() && {
    for (const State state : {State::kRecovering, State::kQueued}) {
      for (int job = 0; job < jobs(); ++job) {
        if (claims_[job].state == state) Admit(job);
      }
    }
    for (int job = 0; job < jobs(); ++job) {
      if (claims_[job].state == State::kRecovering) Grow(job, claims_[job].had);
    }
    for (int job = 0; job < jobs(); ++job) Grow(job, claims_[job].max_workers);
    for (Share& share : shares_) std::ranges::sort(share.workers);
    return std::move(shares_);
  }

 private:
  int jobs() const { return static_cast<int>(claims_.size()); }
  int workers() const { return static_cast<int>(holders_.size()); }
  bool CanRun(int job) const { return shares_[job].usable >= claims_[job].min_workers; }
  int Size(int job) const {
    return static_cast<int>(shares_[job].workers.size()) +
           (claims_[job].state == State::kRunning ? claims_[job].had : 0);
  }

  void Admit(int job) {
    const Claim& claim = claims_[job];
    Share& share = shares_[job];
    std::vector<bool> blocks(claims_.size());
    for (int worker = 0; worker < workers(); ++worker) {
      if (!claim.usable[worker]) continue;
      if (owners_[worker] == kNoJob) {
        ++share.free;
      } else {
        blocks[owners_[worker]] = true;
      }
    }
    for (int other = 0; other < jobs(); ++other) {
      if (blocks[other]) share.blockers.push_back(other);
    }
    if (!CanRun(job) && !claim.patient) return;
    Take(job, claim.elastic ? claim.min_workers : claim.max_workers);
    if (Size(job) < claim.min_workers) AskForSurplus(job);
  }

  // All or nothing: a smaller job is worth its restart only if the waiting one then starts.
  void AskForSurplus(int job) {
    std::vector<int> spare(claims_.size());
    for (int other = 0; other < jobs(); ++other) {
      const Claim& claim = claims_[other];
      if (claim.elastic) spare[other] = claim.had - claim.min_workers - shares_[other].surplus;
    }
    std::vector<int> found;
    for (int worker = 0; worker < workers(); ++worker) {
      const int holder = holders_[worker];
      if (holder == kNoJob || promised_[worker] || !claims_[job].usable[worker]) continue;
      if (spare[holder]-- > 0) found.push_back(worker);
    }
    const int lacking = claims_[job].min_workers - Size(job);
    if (std::ssize(found) < lacking) {
      // It would take and hold whichever of these came free, so they are of no use to a later job.
      for (int worker = 0; worker < workers(); ++worker) {
        if (claims_[job].usable[worker]) promised_[worker] = true;
      }
      return;
    }
    std::ranges::stable_sort(found, {}, [&](int worker) { return -holders_[worker]; });
    for (const int worker : std::span(found).first(lacking)) {
      promised_[worker] = true;
      ++shares_[holders_[worker]].surplus;
    }
  }

  void Grow(int job, int size) {
    const bool waits =
        claims_[job].state != State::kRunning && Size(job) < claims_[job].min_workers;
    if (!waits && shares_[job].surplus == 0) Take(job, std::min(size, claims_[job].max_workers));
  }

  void Take(int job, int size) {
    for (auto next = free_.begin(); next != free_.end() && Size(job) < size; ++next) {
      if (owners_[*next] != kNoJob || !claims_[job].usable[*next]) continue;
      owners_[*next] = job;
      shares_[job].workers.push_back(*next);
    }
  }

  const std::span<const Claim> claims_;
  const std::span<const int> holders_;
  std::vector<int> owners_;     // The holder, or the job that it is set aside for.
  std::vector<bool> promised_;  // To a waiting job, once its holder has given it up.
  std::vector<int> free_;       // In the order in which they are taken.
  std::vector<Share> shares_;
};

}  // namespace

std::vector<Share> Allot(std::span<const Claim> claims, std::span<const int> holders,
                         std::span<const int> doubts) {
  return Allotment(claims, holders, doubts).Run();
}

}  // namespace zerod
