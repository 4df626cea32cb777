#include <ATen/ATen.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "engine/comm/communicator.h"
#include "tests/engine/support/ranks.h"
#include "zerod/error.h"
#include "zerod/world.h"

namespace zerod {
namespace {

at::Tensor ValuesOf(int rank) {
  return (at::arange(35, at::kFloat) * (rank + 1)).sin().view({5, 7});
}

void ExpectWorkingCollectives(const World& world) {
  std::vector<at::Tensor> all;
  all.reserve(world.size());
  for (int rank = 0; rank < world.size(); ++rank) all.push_back(ValuesOf(rank));
  const at::Tensor stacked = at::stack(all);
  EXPECT_TRUE(Near(at::stack(world.AllGather(ValuesOf(world.rank()))), stacked, 0));

  using enum World::Reduction;
  for (const auto& [reduction, expected] : {std::pair(kSum, stacked.sum(0)),
                                            {kMean, stacked.mean(0)},
                                            {kMin, stacked.amin(0)},
                                            {kMax, stacked.amax(0)}}) {
    const at::Tensor transposed = ValuesOf(world.rank()).t();
    world.AllReduce(transposed, reduction);
    EXPECT_TRUE(Near(transposed.t(), expected, 1e-6));
  }

  const at::Tensor transposed = ValuesOf(world.rank()).t();
  world.Broadcast(transposed, world.size() - 1);
  EXPECT_TRUE(Near(transposed.t(), all.back(), 0));

  const at::Tensor count = at::scalar_tensor(world.rank() + 1, at::kLong);
  world.AllReduce(count);
  EXPECT_EQ(count.item<int64_t>(), world.size() * (world.size() + 1) / 2);
  world.AllReduce(at::empty(0));
  world.Barrier();
}

TEST(World, CollectivesGiveWhatOneProcessComputes) {
  for (const int size : {1, 2, 3}) RunOnRanks(size, ExpectWorkingCollectives);
}

TEST(World, RanksThatDisagreeAllNameBothOperations) {
  RunOnRanks(3, [](const World& world) {
    const auto disagree = [&] {
      world.rank() == 2 ? world.Barrier() : world.AllReduce(at::ones(3));
    };
    EXPECT_TRUE(Throws(disagree, {"rank 0 wants to all-reduce", "rank 2 wants to pass a barrier"}));
    EXPECT_TRUE(Throws([&] { world.Barrier(); }, {"disagree"}));
  });
}

TEST(World, ADisagreementOrALossAnywhereInTheTreeReachesEveryRank) {
  RunOnRanks(7, [](const World& world) {
    const at::Tensor own = at::eye(7)[world.rank()] * (world.rank() + 1);
    world.communicator().TakeMaximum("compare", own);
    EXPECT_TRUE(Near(own, at::arange(1, 8), 0));
    EXPECT_TRUE(Throws([&] { world.rank() >= 5 ? world.Barrier() : world.AllReduce(at::ones(3)); },
                       {"rank 0 wants to all-reduce", "rank 5 wants to pass a barrier"}));
  });
  RunOnGloo(7, [](const World& world) {
    world.Barrier();
    if (world.rank() == 6) return;
    EXPECT_TRUE(Throws([&] { world.communicator().TakeMaximum("compare", at::ones(1)); },
                       {"lost contact with rank 6"}));
  });
}

TEST(World, TensorsOfDifferentSizesAreADisagreement) {
  RunOnRanks(2, [](const World& world) {
    EXPECT_TRUE(
        Throws([&] { world.Broadcast(at::ones(3 + world.rank())); }, {"3 of float", "4 of float"}));
  });
}

TEST(World, APeerThatLeftOverADisagreementDoesNotHideIt) {
  RunOnRanks(2, [](const World& world) {
    std::vector<Collective> started;
    const auto disagree = [&] {
      if (world.rank() == 1) world.Barrier();
      // Never waits, so it learns of the trouble when it cannot start one more.
      while (true) {
        started.push_back(world.communicator().AllGather("prefetch", at::ones(2)));
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
      }
    };
    EXPECT_TRUE(Throws(disagree, {"rank 0 wants to prefetch", "rank 1 wants to pass a barrier"}));
    EXPECT_TRUE(Throws([&] { world.Barrier(); }, {"disagree"}));
  });
}

TEST(World, APeerThatIsGoneIsNamed) {
  RunOnRanks(2, [](const World& world) {
    world.Barrier();
    if (world.rank() == 1) return;
    EXPECT_THROW(world.Barrier(), PeerLostError);
    EXPECT_TRUE(Throws([&] { world.Barrier(); }, {"rank 1"}));
  });
}

TEST(LateTransport, PoisonsUntilTheWaitAndNoticesAnEarlyWrite) {
  RunOnLateTransport(2, [](const World& world) {
    const at::Tensor whole = at::full({2, 8}, world.rank(), at::kFloat);
    Collective gather = world.communicator().AllGather("gather", whole);
    EXPECT_TRUE(whole[1 - world.rank()].isnan().all().item<bool>());
    gather.Wait();
    EXPECT_TRUE(Near(whole.select(1, 0), at::tensor({0.0, 1.0}), 0));

    gather = world.communicator().AllGather("gather", whole);
    whole[world.rank()].fill_(5);
    EXPECT_TRUE(Throws([&] { gather.Wait(); }, {"changed while it was being sent"}));
    gather = world.communicator().AllGather("gather", whole);
    whole[1 - world.rank()][7] = 5;
    EXPECT_TRUE(Throws([&] { gather.Wait(); }, {"written while it was being received"}));
  });
}

std::string FreePort() {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  EXPECT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), length), 0);
  getsockname(listener, reinterpret_cast<sockaddr*>(&address), &length);
  close(listener);
  return std::to_string(ntohs(address.sin_port));
}

TEST(World, JoinsTheRanksOfTheEnvironment) {
  for (const auto& names : {std::array{"RANK", "WORLD_SIZE", "LOCAL_RANK"},
                            {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}}) {
    const std::string port = FreePort();
    RunProcesses(2, [&](int rank) {
      setenv("MASTER_ADDR", "127.0.0.1", 1);
      setenv("MASTER_PORT", port.c_str(), 1);
      setenv(names[0], std::to_string(rank).c_str(), 1);
      setenv(names[1], "2", 1);
      setenv(names[2], std::to_string(1 - rank).c_str(), 1);
      testing::internal::CaptureStdout();
      const World world = World::FromEnvironment();
      EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
      EXPECT_EQ(world.rank(), rank);
      EXPECT_EQ(world.size(), 2);
      EXPECT_EQ(world.local_rank(), 1 - rank);
      EXPECT_EQ(world.is_global_zero(), rank == 0);
      ExpectWorkingCollectives(world);
      ExpectWorkingCollectives(World::FromEnvironment());
    });
  }
}

TEST(World, IsOneRankWithNoLauncherAndRefusesHalfAnEnvironment) {
  RunProcesses(1, [](int) {
    clearenv();
    EXPECT_EQ(World::FromEnvironment().size(), 1);
    setenv("WORLD_SIZE", "2", 1);
    EXPECT_TRUE(Throws([] { World::FromEnvironment(); }, {"has no RANK"}));
    setenv("RANK", "2", 1);
    EXPECT_TRUE(Throws([] { World::FromEnvironment(); }, {"RANK is '2'", "from 0 to 1"}));
    setenv("RANK", "1", 1);
    EXPECT_TRUE(Throws([] { World::FromEnvironment(); }, {"has no MASTER_ADDR"}));
  });
}

}  // namespace
}  // namespace zerod
