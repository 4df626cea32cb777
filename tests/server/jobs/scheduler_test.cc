#include "server/jobs/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

namespace zerod {
namespace {

using State = Claim::State;

// Jobs that do at once what their shares say.
class Pool {
 public:
  explicit Pool(int workers) : holders_(workers, kNoJob) {}

  int Submit(int min_workers, int max_workers, std::vector<bool> usable = {}) {
    return Submit(
        {.min_workers = min_workers, .max_workers = max_workers, .usable = std::move(usable)});
  }

  int Submit(Claim claim) {
    if (claim.usable.empty()) claim.usable.assign(holders_.size(), true);
    claim.owner = std::min(claim.owner, static_cast<int>(claims_.size()));
    claims_.push_back(std::move(claim));
    waited_.push_back(0);
    Settle();
    return static_cast<int>(claims_.size()) - 1;
  }

  // Time passes, as in Lineup.
  void Tick() {
    constexpr int kLongestWait = 20;
    const std::vector<Share> shares = Allot(claims_, holders_);
    for (auto& [owner, usage] : usage_) usage *= 0.95;
    for (int job = 0; job < std::ssize(claims_); ++job)
      usage_[claims_[job].owner] += 0.05 * Size(job);
    for (int job = 0; job < std::ssize(claims_); ++job) {
      claims_[job].usage = usage_[claims_[job].owner];
      waited_[job] = shares[job].is_owners_next ? waited_[job] + 1 : 0;
      claims_[job].overdue = waited_[job] > kLongestWait;
    }
    Settle();
  }

  int waited(int job) const { return waited_[job]; }

  void End(int job) {
    std::ranges::replace(holders_, job, kNoJob);
    claims_[job] = {.usable = std::vector<bool>(holders_.size())};
    Settle();
  }

  int Size(int job) const { return static_cast<int>(std::ranges::count(holders_, job)); }
  const std::vector<Claim>& claims() const { return claims_; }
  int restarts() const { return restarts_; }

 private:
  void Settle() {
    for (int moves = 0; Move(); ++moves) ASSERT_LT(moves, 200) << "the jobs restart for ever";
  }

  bool Move() {
    const std::vector<Share> shares = Allot(claims_, holders_);
    bool started = false;
    std::vector<int> takers = holders_;
    for (int job = 0; job < std::ssize(claims_); ++job) {
      for (const int worker : shares[job].workers)
        EXPECT_EQ(std::exchange(takers[worker], job), kNoJob) << "given out twice";
    }
    for (int job = 0; job < std::ssize(claims_); ++job) {
      Claim& claim = claims_[job];
      const std::vector<int>& workers = shares[job].workers;
      if (claim.state == State::kRunning || std::ssize(workers) < claim.min_workers) continue;
      EXPECT_LE(std::ssize(workers), claim.max_workers);
      for (const int worker : workers) {
        EXPECT_TRUE(claim.usable[worker] && holders_[worker] == kNoJob);
        holders_[worker] = job;
      }
      claim.state = State::kRunning;
      claim.had = Size(job);
      started = true;
    }
    if (started) return true;
    for (int job = 0; job < std::ssize(claims_); ++job) {
      Claim& claim = claims_[job];
      const Share& share = shares[job];
      if (claim.state != State::kRunning || (share.workers.empty() && share.surplus == 0)) continue;
      std::ranges::replace(holders_, job, kNoJob);
      claim.had -= share.surplus;
      claim.state = claim.had > 0 ? State::kRecovering : State::kQueued;
      if (claim.had < claim.min_workers) {
        EXPECT_TRUE(claim.had == 0 && claim.can_pause);
        EXPECT_GT(claims_.at(share.yields_to).priority, claim.priority);
      }
      ++restarts_;
      return true;
    }
    return false;
  }

  std::vector<Claim> claims_;
  std::vector<int> holders_;
  std::vector<int> waited_;
  std::map<int, double> usage_;
  int restarts_ = 0;
};

TEST(Scheduler, AJobShrinksForOneThatWaitsAndGrowsBack) {
  Pool pool(4);
  const int elastic = pool.Submit(1, 4);
  EXPECT_EQ(pool.Size(elastic), 4);
  const int fixed = pool.Submit(2, 2);
  EXPECT_EQ(pool.Size(elastic), 2);
  EXPECT_EQ(pool.Size(fixed), 2);
  pool.End(fixed);
  EXPECT_EQ(pool.Size(elastic), 4);
  EXPECT_EQ(pool.restarts(), 2);
}

TEST(Scheduler, NoJobShrinksInVain) {
  Pool pool(4);
  const int running = pool.Submit(2, 4);
  EXPECT_EQ(pool.Size(pool.Submit(3, 3)), 0);
  EXPECT_EQ(pool.Size(running), 4);
  EXPECT_EQ(pool.restarts(), 0);
}

TEST(Scheduler, NoJobShrinksForOneThatWouldNotGetTheWorkers) {
  Pool pool(4);
  pool.Submit(1, 1);
  const int elastic = pool.Submit(1, 3);
  pool.Submit(4, 4);
  EXPECT_EQ(pool.Size(pool.Submit(1, 1)), 0);
  EXPECT_EQ(pool.Size(elastic), 3);
  EXPECT_EQ(pool.restarts(), 0);
}

TEST(Scheduler, SmallJobsDoNotStarveALargeOne) {
  Pool pool(3);
  const int first = pool.Submit(1, 1);
  const int large = pool.Submit(3, 3);
  const int later = pool.Submit(1, 1);
  EXPECT_EQ(pool.Size(later), 0);
  pool.End(first);
  EXPECT_EQ(pool.Size(large), 3);
}

TEST(Scheduler, AJobThatCannotFitBlocksNobody) {
  Pool pool(3);
  const int too_large = pool.Submit(4, 4);
  EXPECT_EQ(pool.Size(pool.Submit(1, 3)), 3);
  EXPECT_EQ(pool.Size(too_large), 0);
}

TEST(Scheduler, AJobGivesUpTheVeryWorkerThatAnotherNeeds) {
  Pool pool(2);
  const int any = pool.Submit(1, 2);
  EXPECT_EQ(pool.Size(pool.Submit(1, 1, {true, false})), 1);
  EXPECT_EQ(pool.Size(any), 1);
}

TEST(Scheduler, AnUrgentJobShrinksOthersIfThatIsEnoughAndElsePausesAsFewAsItCan) {
  Pool pool(8);
  const int fixed = pool.Submit(4, 4);
  const int elastic = pool.Submit(2, 3);
  const int small = pool.Submit(1, 1);
  const int one = pool.Submit({.priority = 1});
  EXPECT_EQ(std::tuple(pool.Size(fixed), pool.Size(elastic), pool.Size(small)),
            std::tuple(4, 2, 1));
  const int four = pool.Submit({.min_workers = 4, .max_workers = 4, .priority = 1});
  EXPECT_EQ(std::tuple(pool.Size(fixed), pool.Size(elastic), pool.Size(small)),
            std::tuple(0, 2, 1));
  EXPECT_EQ(pool.restarts(), 2);
  for (const int job : {one, four}) pool.End(job);
  EXPECT_EQ(std::tuple(pool.Size(fixed), pool.Size(elastic), pool.Size(small)),
            std::tuple(4, 3, 1));
}

TEST(Scheduler, AnUrgentJobGrowsDownToTheOthersMinimumsAndPausesNoScript) {
  Pool pool(6);
  const int script = pool.Submit({.min_workers = 2, .max_workers = 2, .can_pause = false});
  const int elastic = pool.Submit(1, 4);
  const int urgent = pool.Submit({.max_workers = 6, .priority = 1});
  EXPECT_EQ(std::tuple(pool.Size(script), pool.Size(elastic), pool.Size(urgent)),
            std::tuple(2, 1, 3));
  EXPECT_EQ(pool.Size(pool.Submit({.min_workers = 5, .max_workers = 5, .priority = 2})), 0);
  EXPECT_EQ(pool.restarts(), 1);
}

TEST(Scheduler, OwnersShareElasticWorkersEvenlyAndTakeTurnsWithTheirJobs) {
  Pool pool(8);
  const int first = pool.Submit(1, 8);
  const int second = pool.Submit({.max_workers = 8, .owner = 1});
  EXPECT_EQ(std::pair(pool.Size(first), pool.Size(second)), std::pair(4, 4));
  EXPECT_EQ(pool.restarts(), 1);

  Pool one(1);
  for (int i = 0; i < 5; ++i) one.Submit(1, 1);
  const int late = one.Submit({.owner = 1});
  one.Tick();
  one.End(0);
  EXPECT_EQ(one.Size(late), 1);
}

// Jobs arrive faster than they end. With unlike workers, an owner may always have more than the
// others.
TEST(Scheduler, UnderAStreamOfJobsNoneStarvesAmongItsEqualsAndNoWorkerIsGivenOutTwice) {
  constexpr int kTicks = 120;
  constexpr int kLongestJob = 3;
  int overdue = 0;
  for (uint64_t seed = 1; seed <= 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto below = [&](size_t n) { return static_cast<int>(random() % n); };
    const int workers = 2 + below(6);
    Pool pool(workers);
    std::vector<int> work;  // Ticks that each has left to run.
    for (int tick = 0; tick < kTicks; ++tick) {
      // Owner 0 keeps most workers busy, and now and then wants the last one too.
      Claim claim{.owner = below(3), .usable = std::vector(workers, true)};
      if (claim.owner == 0 && below(8) > 0) {
        claim.usable.back() = false;
        claim.min_workers = workers - 1;
      } else if (seed % 2 == 0) {
        std::fill(claim.usable.begin(), claim.usable.end() - 1, false);
      } else {
        claim.min_workers = 1 + below(workers);
      }
      claim.max_workers = claim.min_workers + below(3);
      pool.Submit(claim);
      work.push_back(1 + below(kLongestJob));
      pool.Tick();
      for (int job = 0; job < std::ssize(work); ++job) {
        overdue += pool.claims()[job].overdue ? 1 : 0;
        ASSERT_LE(pool.waited(job), 21 + 3 * kLongestJob) << job;
        if (pool.Size(job) > 0 && --work[job] == 0) pool.End(job);
      }
    }
  }
  EXPECT_GT(overdue, 0);
}

TEST(Scheduler, RandomPoolsComeToRestAndEveryJobThatFitsRuns) {
  int restarts = 0;
  for (uint64_t seed = 1; seed <= 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto below = [&](size_t n) { return static_cast<int>(random() % n); };
    const int workers = 1 + below(8);
    Pool pool(workers);
    const auto end_one = [&] {
      std::vector<int> running;
      for (int job = 0; job < std::ssize(pool.claims()); ++job) {
        if (pool.Size(job) > 0) running.push_back(job);
      }
      if (!running.empty()) pool.End(running[below(running.size())]);
      return !running.empty();
    };
    for (int i = 0; i < 8; ++i) {
      std::vector<bool> usable(workers);
      for (int worker = 0; worker < workers; ++worker)
        usable[worker] = seed % 2 == 0 || below(3) > 0;
      const int min_workers = 1 + below(3);
      const bool shared = seed % 3 > 0;
      pool.Submit({.min_workers = min_workers,
                   .max_workers = min_workers + below(4),
                   .priority = shared ? below(3) : 0,
                   .can_pause = below(8) > 0,
                   .owner = shared ? below(3) : 0,
                   .usable = usable});
      if (below(2) == 0) pool.Tick();
      if (below(3) == 0) end_one();
    }
    while (end_one()) {
    }
    for (const Claim& claim : pool.claims()) {
      EXPECT_LT(std::ranges::count(claim.usable, true), claim.min_workers)
          << "it fits, but never ran";
    }
    restarts += pool.restarts();
  }
  EXPECT_GT(restarts, 1000);
}

}  // namespace
}  // namespace zerod
