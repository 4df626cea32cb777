#include "server/jobs/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace zerod {
namespace {

using State = Claim::State;

// Jobs that do at once what their shares say.
class Pool {
 public:
  explicit Pool(int workers) : holders_(workers, kNoJob) {}

  int Submit(int min_workers, int max_workers, std::vector<bool> usable = {}) {
    if (usable.empty()) usable.assign(holders_.size(), true);
    claims_.push_back(
        {.min_workers = min_workers, .max_workers = max_workers, .usable = std::move(usable)});
    Settle();
    return static_cast<int>(claims_.size()) - 1;
  }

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
      return true;
    }
    for (int job = 0; job < std::ssize(claims_); ++job) {
      Claim& claim = claims_[job];
      const Share& share = shares[job];
      if (claim.state != State::kRunning || (share.workers.empty() && share.surplus == 0)) continue;
      std::ranges::replace(holders_, job, kNoJob);
      claim.state = State::kRecovering;
      claim.had -= share.surplus;
      EXPECT_GE(claim.had, claim.min_workers);
      ++restarts_;
      return true;
    }
    return false;
  }

  std::vector<Claim> claims_;
  std::vector<int> holders_;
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

TEST(Scheduler, RandomPoolsComeToRestAndEveryJobThatFitsRuns) {
  int restarts = 0;
  for (uint64_t seed = 1; seed <= 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto below = [&](size_t n) { return static_cast<int>(random() % n); };
    const int workers = 1 + below(6);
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
      pool.Submit(min_workers, min_workers + below(4), usable);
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
