// Hybrid sharding, and gathers that outlast Step(). tests/netns/hybrid counts the bytes on real
// links.

#include "core/mesh.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

TEST(Mesh, GivesReplicasNeighbouringShards) {
  const Mesh mesh(6, 2);
  EXPECT_EQ(mesh.ShardGroup(3), (Group{2, 3}));
  EXPECT_EQ(mesh.Replicas(3), (Group{1, 3, 5}));
  EXPECT_EQ(mesh.Owners(), (Group{0, 2, 4, 1, 3, 5}));
  EXPECT_EQ(Mesh(3, 0).Owners(), (Group{0, 1, 2}));
}

TEST(Hybrid, MatchesAPlainLoopInEveryLayout) {
  RunOnRanks(4, [](const World& world) {
    // With one micro-batch, or with five, a whole shard group is idle.
    for (const auto& [shard_size, micro_batches] : {std::pair(2, 5), {2, 1}, {1, 8}}) {
      const Settings base{.micro_batches = micro_batches, .shard_size = shard_size};
      const History expected = TrainPlainly(Maker<Stack>(), base, 2);
      for (const Settings& settings : EveryLayout(base)) {
        SCOPED_TRACE(settings);
        ExpectSame(Train(world, Maker<Stack>(), settings, 2), expected, 1e-5);
      }
    }
  });
}

// The last block's bias gets part of its gradient after its bucket has gone.
struct UsedEarly : Stack {
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    return Stack::forward(x * blocks.back()->down->bias.exp(), micro_batch);
  }
};

TEST(Hybrid, TakesAGradientThatComesLate) {
  RunOnRanks(4, [](const World& world) {
    for (const int stage : {0, 1, 2}) {
      const Settings settings{.stage = stage, .micro_batches = 8, .shard_size = 2};
      ExpectSame(Train(world, Maker<UsedEarly>(), settings, 2),
                 TrainPlainly(Maker<UsedEarly>(), settings, 2), 1e-5);
    }
  });
}

TEST(Hybrid, KeepsTheReproducibleBits) {
  RunOnRanks(4, [](const World& world) {
    Settings base{.precision = kBf16, .micro_batches = 7, .reproducible = true};
    const History expected = Train(World::FromEnvironment(), Maker<Stack>(0.3), base, 2);
    base.shard_size = 2;
    for (const Settings& settings : EveryLayout(base)) {
      SCOPED_TRACE(settings);
      ExpectSame(Train(world, Maker<Stack>(0.3), settings, 2), expected, 0);
    }
  });
}

TEST(Hybrid, AddsInFp32AndNamesTheRankThatOverflowed) {
  RunOnRanks(4, [](const World& world) {
    const auto step = [&](int shard_size, double factor) {
      Engine engine(Maker<Stack>()(), world,
                    Settings{.stage = 2, .precision = kBf16, .shard_size = shard_size}.Json());
      const Batch batch = MakeBatch(0, world.rank());
      engine.Backward(Loss(engine.Forward(batch.x * factor, 0), batch.y));
      return engine.Step().value();
    };
    EXPECT_NEAR(step(2, 1).grad_norm / step(-1, 1).grad_norm, 1, 2e-7);
    EXPECT_TRUE(step(2, world.rank() == 3 ? NAN : 1).skip_reason.starts_with("rank 3 had"));
  });
}

TEST(Hybrid, ACheckpointLoadsWithAnyShardSize) {
  const TempDir dir;
  RunOnGloo(4, [&](const World& world) {
    const auto config = [](int shard_size) {
      return Settings{.stage = 3, .reproducible = true, .shard_size = shard_size}.Json();
    };
    Engine first(Maker<Stack>()(), world, config(2));
    Train(first, 1);
    first.SaveCheckpoint(dir / "saved");
    const History expected = Train(first, 1);
    for (const int shard_size : {-1, 1, 2}) {
      Engine second(Maker<Stack>()(), world, config(shard_size));
      second.LoadCheckpoint(dir / "saved");
      ExpectSame(Train(second, 1), expected, 0);
    }
  });
}

TEST(OverlappedGather, ChangesNoBitAndLetsOneRankRunAlone) {
  RunOnRanks(3, [](const World& world) {
    for (const Settings& settings : EveryLayout()) {
      SCOPED_TRACE(settings);
      const auto train = [&](bool overlap) {
        Engine engine(Maker<Stack>()(), world, settings.Json(), {.overlap_gather = overlap});
        Train(engine, 1);
        if (settings.stage < 3 && world.rank() == 2) {
          const at::NoGradGuard no_grad;
          EXPECT_TRUE(engine.Forward(MakeBatch(9, 9).x, 0).isfinite().all().item<bool>());
        }
        const at::Tensor weight = engine.module().parameters().back();
        engine.SetParameter(weight, at::full(weight.sizes(), 0.1));
        return Train(engine, 2);
      };
      ExpectSame(train(true), train(false), 0);
    }
  });
}

}  // namespace
}  // namespace zerod
