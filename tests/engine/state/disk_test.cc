#include "engine/state/disk.h"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>

#include "core/chunk_sizes.h"
#include "tests/engine/support/ranks.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

constexpr int64_t kTile = 4096;
constexpr int64_t kBeyondThePool = 2 * kTile * kDiskBuffers;

int DescriptorIn(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (std::filesystem::read_symlink(entry).parent_path() == folder)
      return std::stoi(entry.path().filename());
  }
  return -1;
}

// Any write past that fails, as on a full disk.
void LimitFiles(rlim_t bytes) {
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

TEST(Disk, ArraysBehaveAsTensorsUnderRandomUse) {
  const TempDir dir;
  RunProcesses(1, [&](int) {
    Disk disk(kTile);
    std::vector<std::pair<FlatArray, at::Tensor>> twins;
    for (const auto& [numel, type] : {std::pair{kBeyondThePool + 77, at::kFloat},
                                      {int64_t{5}, at::kFloat},
                                      {70 * kTile, at::kBFloat16},
                                      {9 * kTile - 1, at::kByte}}) {
      twins.emplace_back(disk.Allocate(dir / c10::str(type), numel, type), at::zeros(numel, type));
    }
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (int round = 0; round < 600; ++round) {
      const auto& [array, tensor] = twins[random() % twins.size()];
      const auto begin = static_cast<int64_t>(random() % array.numel());
      const auto count =
          static_cast<int64_t>(random() % (array.numel() - begin + 1) >> random() % 8);
      const FlatArray part = array.Narrow(begin, count);
      const at::Tensor expected = tensor.narrow(0, begin, count);
      if (const auto action = random() % 20; action < 6) {
        part.CopyFrom(expected.random_(100));
      } else if (action < 10) {
        Sweep().Add({{part, Intent::kUpdate}}, [](Range, auto tiles) { tiles[0].add_(1); }).Run();
        expected.add_(1);
      } else if (action < 13) {
        part.Prefetch();
      } else if (action == 13) {
        array.Forget();
        tensor.zero_();
      } else {
        ASSERT_TRUE(part.Read().equal(expected)) << "round " << round;
      }
    }
    for (const auto& [array, tensor] : twins) EXPECT_TRUE(array.Read().equal(tensor));
    EXPECT_GT(disk.traffic().read, disk.traffic().reserved);
  });
}

TEST(Disk, APassMovesEachByteOnceAndReadsNothingThatItReplaces) {
  const TempDir dir;
  RunProcesses(1, [&](int) {
    Disk disk(kTile);
    const FlatArray from = disk.Allocate(dir.path(), kBeyondThePool, at::kFloat);
    const FlatArray to = disk.Allocate(dir.path(), kBeyondThePool, at::kFloat);
    for (const FlatArray& array : {from, to}) array.CopyFrom(at::randn(kBeyondThePool));
    to.CopyFrom(from);
    EXPECT_EQ(disk.traffic().read, 4 * kBeyondThePool);
    EXPECT_EQ(disk.traffic().written, 3 * (4 * kBeyondThePool));
    EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
  });
}

TEST(Disk, NamesTheFolderThatItCannotUseOrThatIsFull) {
  const TempDir dir;
  dir.Write("file", "");
  RunProcesses(1, [&](int) {
    Disk disk(kTile);
    EXPECT_TRUE(Throws([&] { disk.Allocate(dir / "file/below", 1, at::kFloat); },
                       {"nvme_path", "file/below", "Not a directory"}));
    LimitFiles(1 << 20);
    EXPECT_TRUE(Throws([&] { disk.Allocate(dir.path(), 1 << 20, at::kFloat); },
                       {"needs more room", dir.path().native()}));
  });
}

TEST(Disk, AFailedWriteOrReadIsNamedAndNoLaterUseSucceeds) {
  const TempDir dir;
  RunProcesses(2, [&](int rank) {
    Disk disk(kTile);
    const FlatArray array = disk.Allocate(dir.path(), kBeyondThePool, at::kFloat);
    const at::Tensor values = at::randn(kBeyondThePool);
    array.CopyFrom(values);
    array.Read();
    if (rank == 0) {
      LimitFiles(4 * kTile);
      EXPECT_TRUE(Throws([&] { array.CopyFrom(values); },
                         {"cannot write", dir.path().native(), "File too large"}));
    } else {
      ASSERT_EQ(ftruncate(DescriptorIn(std::filesystem::canonical(dir.path())), 0), 0);
      EXPECT_TRUE(Throws([&] { array.Read(); }, {"cannot read", dir.path().native(), "cut short"}));
    }
    EXPECT_TRUE(Throws([&] { array.Narrow(0, 1).Read(); }, {"disk offload cannot"}));
  });
}

}  // namespace
}  // namespace zerod
