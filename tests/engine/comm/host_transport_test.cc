#include <ATen/ATen.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <random>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "engine/comm/gloo_transport.h"
#include "engine/comm/shared_memory.h"
#include "tests/engine/support/ranks.h"
#include "tests/support/temp_dir.h"
#include "zerod/error.h"

namespace zerod {
namespace {

std::unique_ptr<Transport> ConnectInSharedMemory(const TempDir& dir, int rank, int size) {
  return ConnectGloo(c10::make_intrusive<c10d::FileStore>(dir / "store", size),
                     {.rank = rank, .size = size, .timeout = std::chrono::minutes(2)});
}

at::Tensor Content(int from, int to, int number, int64_t bytes) {
  return (at::arange(bytes) * 7 + from + 3 * to + 11 * number).to(at::kByte);
}

// Messages of every size and kind of memory, few tags, and waits in an order of each rank's own.
void ExpectMessagesArrive(Transport& transport) {
  constexpr int64_t kSizes[] = {1, 100, 4096, 4097, 20000};
  std::mt19937 shared(1);  // NOLINT(bugprone-random-generator-seed)
  std::mt19937 own(transport.rank());
  std::vector<std::unique_ptr<Transfer>> transfers;
  std::vector<std::pair<at::Tensor, at::Tensor>> expected;
  for (int number = 0; number < 400; ++number) {
    const int64_t bytes = kSizes[shared() % std::size(kSizes)];
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < transport.size(); ++peer) {
      if (peer == transport.rank()) continue;
      const at::Tensor content = Content(transport.rank(), peer, number, bytes);
      const at::Tensor room = own() % 2 == 0 ? transport.Allocate(bytes + 5) : at::Tensor();
      sends.push_back({peer, room.defined() ? room.narrow(0, 5, bytes).copy_(content) : content});
      receives.push_back({peer, at::empty(bytes, at::kByte)});
      expected.emplace_back(receives.back().data, Content(peer, transport.rank(), number, bytes));
    }
    transfers.push_back(transport.Start(sends, receives, static_cast<int>(shared() % 3) * 2 + 1));
  }
  std::ranges::shuffle(transfers, own);
  for (const std::unique_ptr<Transfer>& transfer : transfers) transfer->Wait();
  for (const auto& [received, content] : expected) ASSERT_TRUE(received.equal(content));
}

TEST(HostTransport, MessagesOfOneTagArriveInOrderWhateverTheirSizeAndMemory) {
  const TempDir dir;
  RunProcesses(3, [&](int rank) {
    const std::unique_ptr<Transport> transport = ConnectInSharedMemory(dir, rank, 3);
    EXPECT_TRUE(transport->Allocate(1).defined());
    ExpectMessagesArrive(*transport);
  });
}

TEST(HostTransport, ARankWithNoSharedMemorySaysSoAndIsReachedByTheNetwork) {
  const TempDir dir;
  RunProcesses(3, [&](int rank) {
    const rlimit small{1 << 30, 1 << 30};
    if (rank == 1) setrlimit(RLIMIT_FSIZE, &small);
    testing::internal::CaptureStderr();
    const std::unique_ptr<Transport> transport = ConnectInSharedMemory(dir, rank, 3);
    EXPECT_EQ(testing::internal::GetCapturedStderr().find("ulimit -f") != std::string::npos,
              rank == 1);
    EXPECT_EQ(transport->Allocate(1).defined(), rank != 1);
    ExpectMessagesArrive(*transport);
  });
}

TEST(HostTransport, APeerThatDiesEndsEveryWaitForIt) {
  const TempDir dir;
  RunProcesses(2, [&](int rank) {
    const std::unique_ptr<Transport> transport = ConnectInSharedMemory(dir, rank, 2);
    const Message go{1 - rank, at::zeros(1)};
    if (rank == 1) {
      transport->Start({}, {go}, 5)->Wait();
      _exit(0);
    }
    const std::unique_ptr<Transfer> send = transport->Start({{1, at::ones(9000)}}, {}, 1);
    const std::unique_ptr<Transfer> receive = transport->Start({}, {{1, at::ones(9000)}}, 3);
    transport->Start({go}, {}, 5)->Wait();
    EXPECT_THROW(send->Wait(), PeerLostError);
    EXPECT_TRUE(Throws([&] { receive->Wait(); }, {"lost contact with rank 1"}));
    EXPECT_THROW(transport->Start({}, {go}, 7)->Wait(), PeerLostError);
    EXPECT_THROW(transport->Start({go}, {}, 7)->Wait(), PeerLostError);
  });
}

TEST(HostTransport, AMessageWhoseSenderHasGoneIsNotTakenForGood) {
  const TempDir dir;
  RunProcesses(2, [&](int rank) {
    const std::unique_ptr<Transport> transport = ConnectInSharedMemory(dir, rank, 2);
    if (rank == 1) {
      transport->Start({{0, at::ones(9000)}}, {}, 1);
      return;
    }
    EXPECT_THROW(transport->Start({}, {{1, at::zeros(1)}}, 3)->Wait(), PeerLostError);
    EXPECT_THROW(transport->Start({}, {{1, at::zeros(9000)}}, 1)->Wait(), PeerLostError);
  });
}

TEST(HostTransport, AReceiveThatWasDroppedIsNeverWrittenTo) {
  const TempDir dir;
  RunProcesses(2, [&](int rank) {
    const std::unique_ptr<Transport> transport = ConnectInSharedMemory(dir, rank, 2);
    const auto meet = [&] {
      transport->Start({{1 - rank, at::ones(1)}}, {{1 - rank, at::ones(1)}}, 3)->Wait();
    };
    const at::Tensor values = at::full(9000, rank, at::kFloat);
    if (rank == 0) transport->Start({}, {{1, values}}, 1);
    meet();
    if (rank == 1) transport->Start({{0, values}}, {}, 1)->Wait();
    meet();
    EXPECT_EQ(values.max().item<float>(), rank);
  });
}

TEST(SharedMemory, HasNoNameAndGivesFreedPagesBack) {
  const std::shared_ptr<SharedMemory> memory = SharedMemory::Create().value();
  const auto held = [&] {
    struct stat status{};
    fstat(memory->descriptor(), &status);
    EXPECT_EQ(status.st_nlink, 0);
    return status.st_blocks * 512;
  };
  const at::Tensor kept = memory->Allocate(1 << 22).fill_(1);
  at::Tensor freed = memory->Allocate(1 << 22).fill_(2);
  EXPECT_EQ(memory->Find(freed.narrow(0, 9, 1)), (1 << 22) + 9);
  EXPECT_EQ(memory->Find(at::ones(3)), std::nullopt);
  EXPECT_EQ(held(), 2 << 22);
  freed.reset();
  EXPECT_EQ(held(), 1 << 22);
  EXPECT_EQ(kept.min().item<int>(), 1);
}

}  // namespace
}  // namespace zerod
