#include "server/jobs/scheduler.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

namespace zerod {
namespace {

using State = Claim::State;

class Allotment {
 public:
  Allotment(std::span<const Claim> claims, std::span<const int> holders,
            std::span<const int> doubts)
      : claims_(claims),
        users_(holders.begin(), holders.end()),
        promised_(holders.size()),
        jobs_(claims.size()),
        shares_(claims.size()) {
    for (int job = 0; job < std::ssize(claims); ++job) {
      tiers_[claims[job].priority].push_back(job);
      shares_[job].usable = static_cast<int>(std::ranges::count(claims[job].usable, true));
    }
    for (int worker = 0; worker < workers(); ++worker)
      (holders[worker] == kNoJob ? free_ : jobs_[holders[worker]].held).push_back(worker);
    // A job takes the workers that the others can do without, and above all the most urgent others.
    for (const auto& [priority, tier] : std::views::reverse(tiers_)) {
      std::vector<int> demand(holders.size());
      for (const int job : tier) {
        if (Runs(job) || !CanRun(job)) continue;
        for (const int worker : free_) demand[worker] += claims[job].usable[worker];
      }
      std::ranges::stable_sort(free_, {}, [&](int worker) { return demand[worker]; });
    }
    if (!doubts.empty())
      std::ranges::stable_sort(free_, {}, [&](int worker) { return doubts[worker]; });
  }

  std::vector<Share> Run() && {
    for (const auto& [priority, tier] : tiers_) {
      AdmitAll(tier);
      for (const int job : tier) {
        if (claims_[job].state == State::kRecovering && MayGrow(job)) Take(job, claims_[job].had);
      }
      KeepRestartingJobs();
      Spread(tier);
      for (const int job : tier) AskToGrow(job);
    }
    for (Share& share : shares_) std::ranges::sort(share.workers);
    return std::move(shares_);
  }

 private:
  struct Job {
    std::vector<int> held;  // The workers that it runs on.
    size_t next_free = 0;   // It has no use for those of `free_` before this one.
    int given = 0;          // Of its own, that are promised to other jobs.
    int expected = 0;       // Of other jobs', that are promised to it.
    bool pauses = false;
  };

  int workers() const { return static_cast<int>(users_.size()); }
  bool Runs(int job) const { return claims_[job].state == State::kRunning; }
  bool CanRun(int job) const { return shares_[job].usable >= claims_[job].min_workers; }
  // Once all have done what they are asked.
  int Size(int job) const {
    return static_cast<int>(shares_[job].workers.size()) + jobs_[job].expected +
           (Runs(job) ? claims_[job].had - shares_[job].surplus : 0);
  }
  bool MayGrow(int job) const {
    return (Runs(job) || Size(job) >= claims_[job].min_workers) && shares_[job].surplus == 0;
  }
  int Spare(int job) const {
    const Claim& claim = claims_[job];
    const int kept = jobs_[job].pauses ? 0 : claim.elastic ? claim.min_workers : claim.had;
    return std::max(claim.had - kept - jobs_[job].given, 0);
  }
  // By owner.
  std::vector<int> Holdings(std::span<const int> tier) const {
    std::vector<int> holdings(claims_.size());
    for (const int job : tier) holdings[claims_[job].owner] += Size(job);
    return holdings;
  }

  void AdmitAll(const std::vector<int>& tier) {
    std::vector<int> waiting;
    std::set<int> owners;
    for (const int job : tier) {
      if (!Runs(job)) waiting.push_back(job);
      shares_[job].is_owners_next = claims_[job].state == State::kQueued && CanRun(job) &&
                                    owners.insert(claims_[job].owner).second;
    }
    while (!waiting.empty()) {
      const std::vector<int> holdings = Holdings(tier);
      const auto next = std::ranges::min_element(waiting, {}, [&](int job) {
        const Claim& claim = claims_[job];
        if (claim.state == State::kRecovering) return -2.0;
        return claim.overdue ? -1.0 : holdings[claim.owner] + claim.usage;
      });
      Admit(*next);
      waiting.erase(next);
    }
  }

  void Admit(int job) {
    const Claim& claim = claims_[job];
    Share& share = shares_[job];
    std::vector<bool> blocks(claims_.size());
    for (int worker = 0; worker < workers(); ++worker) {
      if (!claim.usable[worker]) continue;
      if (users_[worker] == kNoJob || users_[worker] == job) {
        ++share.free;
      } else {
        blocks[users_[worker]] = true;
      }
    }
    for (int other = 0; other < std::ssize(claims_); ++other) {
      if (blocks[other]) share.blockers.push_back(other);
    }
    if (!CanRun(job) && !claim.patient) return;
    Take(job, claim.elastic ? claim.min_workers : claim.max_workers);
    if (Size(job) < claim.min_workers) AskToStart(job);
  }

  // A job that has shrunk for a more urgent one is not to lose the rest to it while it restarts.
  void KeepRestartingJobs() {
    for (const auto& [priority, tier] : tiers_) {
      for (const int job : tier) {
        const Claim& claim = claims_[job];
        if (claim.state != State::kRecovering || Size(job) > 0) continue;
        const auto fits = [&](int worker) {
          return users_[worker] == kNoJob && claim.usable[worker];
        };
        if (std::ranges::count_if(free_, fits) >= claim.min_workers) Take(job, claim.min_workers);
      }
    }
  }

  void Spread(const std::vector<int>& tier) {
    std::vector<int> holdings = Holdings(tier);
    std::vector<int> growing;
    std::ranges::copy_if(tier, std::back_inserter(growing), [&](int job) { return MayGrow(job); });
    while (!growing.empty()) {
      const auto next = std::ranges::min_element(growing, {}, [&](int job) {
        return std::pair(holdings[claims_[job].owner], claims_[job].usage);
      });
      const int size = Size(*next);
      Take(*next, size + 1);
      if (Size(*next) > size) {
        ++holdings[claims_[*next].owner];
      } else {
        growing.erase(next);
      }
    }
  }

  void Take(int job, int size) {
    size = std::min(size, claims_[job].max_workers);
    for (size_t& next = jobs_[job].next_free; next < free_.size() && Size(job) < size; ++next) {
      const int worker = free_[next];
      if (users_[worker] != kNoJob || !claims_[job].usable[worker]) continue;
      users_[worker] = job;
      shares_[job].workers.push_back(worker);
    }
  }

  // The running jobs that may have to give to `job`: first those that pause anyway, then the least
  // urgent, and then the newest.
  std::vector<int> Givers(int job) const {
    std::vector<int> givers;
    for (int other = 0; other < std::ssize(claims_); ++other) {
      if (other != job && Runs(other) && claims_[other].priority <= claims_[job].priority)
        givers.push_back(other);
    }
    std::ranges::sort(givers, {}, [&](int other) {
      return std::tuple(!jobs_[other].pauses, claims_[other].priority, -other);
    });
    return givers;
  }

  // The giver's workers that `job` could have.
  std::vector<int> Offer(int giver, int job) const {
    std::vector<int> offer;
    std::ranges::copy_if(jobs_[giver].held, std::back_inserter(offer), [&](int worker) {
      return !promised_[worker] && claims_[job].usable[worker];
    });
    return offer;
  }

  void Promise(int giver, int worker, int job) {
    promised_[worker] = true;
    ++jobs_[job].expected;
    ++jobs_[giver].given;
    Share& share = shares_[giver];
    share.surplus = jobs_[giver].pauses ? claims_[giver].had : jobs_[giver].given;
    if (share.yields_to == kNoJob && claims_[giver].priority < claims_[job].priority)
      share.yields_to = job;
  }

  // All or nothing: a smaller job is worth its restart only if the waiting one then starts.
  void AskToStart(int job) {
    const Claim& claim = claims_[job];
    int lacking = claim.min_workers - Size(job);
    std::vector<std::pair<int, int>> pausable;  // Each with what its pause would add.
    for (const int giver : Givers(job)) {
      const int offer = static_cast<int>(Offer(giver, job).size());
      lacking -= std::min(offer, Spare(giver));
      if (offer > Spare(giver) && claims_[giver].can_pause &&
          claims_[giver].priority < claim.priority)
        pausable.emplace_back(giver, offer - Spare(giver));
    }
    size_t needed = 0;
    while (lacking > 0 && needed < pausable.size()) lacking -= pausable[needed++].second;
    if (lacking > 0) {
      // It would take and hold whichever of these came free, so they are of no use to a later job.
      for (int worker = 0; worker < workers(); ++worker) {
        if (claim.usable[worker]) promised_[worker] = true;
      }
      return;
    }
    while (needed-- > 0) {
      const auto [giver, gain] = pausable[needed];
      jobs_[giver].pauses = lacking + gain > 0;
      if (!jobs_[giver].pauses) lacking += gain;
    }
    for (const int giver : Givers(job)) {
      for (const int worker : Offer(giver, job)) {
        if (Size(job) < claim.min_workers && Spare(giver) > 0) Promise(giver, worker, job);
      }
    }
  }

  void AskToGrow(int job) {
    const Claim& claim = claims_[job];
    if (!MayGrow(job) || Size(job) >= claim.max_workers) return;
    const std::vector<int>& tier = tiers_.at(claim.priority);
    std::vector<int> holdings = Holdings(tier);
    // An owner gives nothing up while it has yet to get what is counted here.
    for (const int other : tier) {
      const int owner = claims_[other].owner;
      if (owner != claim.owner && (!shares_[other].workers.empty() || jobs_[other].expected > 0))
        holdings[owner] = 0;
    }
    for (const int giver : Givers(job)) {
      // The giver chooses anew which workers it runs on, so whichever it leaves must do.
      const Claim& other = claims_[giver];
      if (Spare(giver) == 0 || !std::ranges::equal(other.usable, claim.usable, std::less_equal())) {
        continue;
      }
      const bool is_equal = other.priority == claim.priority;
      for (const int worker : Offer(giver, job)) {
        if (Size(job) >= claim.max_workers || Spare(giver) == 0 ||
            (is_equal && holdings[other.owner] < holdings[claim.owner] + 2)) {
          break;
        }
        Promise(giver, worker, job);
        ++holdings[claim.owner];
        if (is_equal) --holdings[other.owner];
      }
    }
  }

  const std::span<const Claim> claims_;
  std::map<int, std::vector<int>, std::greater<>> tiers_;  // The jobs of each priority.
  std::vector<int> users_;      // By worker: the job that runs on it, or that it is set aside for.
  std::vector<bool> promised_;  // To another job, once its holder has given it up.
  std::vector<int> free_;       // In the order in which they are taken.
  std::vector<Job> jobs_;
  std::vector<Share> shares_;
};

}  // namespace

std::vector<Share> Allot(std::span<const Claim> claims, std::span<const int> holders,
                         std::span<const int> doubts) {
  return Allotment(claims, holders, doubts).Run();
}

}  // namespace zerod
