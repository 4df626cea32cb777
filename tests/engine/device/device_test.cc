// The choice of a device, and the transports of its tensors. On a CPU, a stand-in that is as strict
// as NCCL takes its place.

#include "engine/device/device.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <vector>

#include "engine/comm/backend_transport.h"
#include "engine/comm/connect.h"
#include "engine/comm/staged_transport.h"
#include "tests/engine/support/late_transport.h"
#include "tests/engine/support/ranks.h"
#include "tests/support/temp_dir.h"
#include "zerod/error.h"

namespace zerod {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;
using Work = c10::intrusive_ptr<c10d::Work>;
using ::testing::HasSubstr;

constexpr std::chrono::minutes kTimeout(2);

void RunWithStore(int size, const std::function<void(const Store&, const GlooOptions&)>& body) {
  const TempDir dir;
  RunProcesses(size, [&](int rank) {
    body(c10::make_intrusive<c10d::FileStore>(dir / "store", size),
         {.rank = rank, .size = size, .timeout = kTimeout});
  });
}

// Row r of rank s is 100 s + 10 r, and so on up.
at::Tensor RowsOf(int rank, int size, at::ScalarType type) {
  return (100 * rank + 10 * at::arange(size).unsqueeze(1) + at::arange(7)).to(type);
}

void ExpectCollectives(Communicator& communicator) {
  const int rank = communicator.rank();
  const int size = communicator.size();
  const at::Device device = communicator.device();
  for (const at::ScalarType type : {at::kHalf, at::kFloat, at::kShort}) {
    std::vector<at::Tensor> gathered;
    std::vector<at::Tensor> sent_here;
    for (int peer = 0; peer < size; ++peer) {
      gathered.push_back(RowsOf(peer, size, type)[peer]);
      if (peer != rank) sent_here.push_back(RowsOf(peer, size, type)[rank]);
    }
    const at::Tensor whole = RowsOf(rank, size, type).to(device);
    const at::Tensor rows = whole.clone();
    const at::Tensor received = at::zeros({size - 1, 7}, whole.options());
    Collective gather = communicator.AllGather("gather", whole);
    communicator.AllToAll("exchange", rows, received).Wait();
    gather.Wait();
    EXPECT_TRUE(Near(whole.cpu(), at::stack(gathered), 0));
    EXPECT_TRUE(Near(received.cpu(), at::stack(sent_here), 0));
    communicator.Broadcast("tell", rows, 1).Wait();
    EXPECT_TRUE(Near(rows.cpu(), RowsOf(1, size, type), 0));
  }
}

struct Fate {
  std::atomic<bool> shut_down = false;
  std::atomic<bool> aborted = false;
  bool peer_lost = false;
  bool drops_own = false;                           // A message to the rank itself.
  std::optional<std::shared_future<void>> closing;  // shutdown() and abort() wait for it.
};

// Like NCCL, it has no tags and no int16, sends only in batches, and works in place only at a
// rank's own part.
class StrictBackend : public c10d::Backend {
 public:
  StrictBackend(std::unique_ptr<Transport> wire, std::shared_ptr<Fate> fate)
      : Backend(wire->rank(), wire->size()), wire_(std::move(wire)), fate_(std::move(fate)) {}

  void startCoalescing() override { batch_.emplace(); }
  Work send(std::vector<at::Tensor>& data, int peer, int /*tag*/) override {
    batch_.value().sends.push_back({peer, Checked(data.at(0))});
    return {};
  }
  Work recv(std::vector<at::Tensor>& data, int peer, int /*tag*/) override {
    batch_.value().receives.push_back({peer, Checked(data.at(0))});
    return {};
  }
  Work endCoalescing() override {
    Batch batch = std::exchange(batch_, std::nullopt).value();
    const auto is_own = [this](const Message& message) { return message.peer == rank_; };
    if (const auto own = std::ranges::find_if(batch.sends, is_own); own != batch.sends.end()) {
      if (!fate_->drops_own) std::ranges::find_if(batch.receives, is_own)->data.copy_(own->data);
    }
    std::erase_if(batch.sends, is_own);
    std::erase_if(batch.receives, is_own);
    return batch.sends.empty() && batch.receives.empty() ? Work() : Start(batch, [] {});
  }

  Work _allgather_base(at::Tensor& all, at::Tensor& own, const c10d::AllgatherOptions&) override {
    const at::Tensor parts = Parts(all, own);
    Batch batch;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      batch.sends.push_back({peer, own});
      batch.receives.push_back({peer, parts[peer]});
    }
    return Start(batch, [] {});
  }

  Work _reduce_scatter_base(at::Tensor& own, at::Tensor& all,
                            const c10d::ReduceScatterOptions&) override {
    const at::Tensor parts = Parts(all, own);
    const at::Tensor terms = at::zeros_like(parts);
    Batch batch;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      batch.sends.push_back({peer, parts[peer]});
      batch.receives.push_back({peer, terms[peer]});
    }
    return Start(batch, [own, terms] { own.add_(terms.sum(0)); });
  }

  void shutdown() override { Close(fate_->shut_down); }
  void abort() override { Close(fate_->aborted); }

 private:
  struct Batch {
    std::vector<Message> sends;
    std::vector<Message> receives;
  };

  struct Pending : c10d::Work {
    bool wait(std::chrono::milliseconds timeout) override {
      EXPECT_EQ(timeout, kNoTimeout) << "the host would wait";
      complete();
      return true;
    }
    std::function<void()> complete;
  };

  static at::Tensor Checked(const at::Tensor& tensor) {
    EXPECT_NE(tensor.scalar_type(), at::kShort);
    return tensor;
  }

  at::Tensor Parts(const at::Tensor& all, const at::Tensor& own) const {
    at::Tensor parts = Checked(all).view({size_, own.numel()});
    EXPECT_EQ(parts[rank_].data_ptr(), own.data_ptr());
    return parts;
  }

  Work Start(const Batch& batch, const std::function<void()>& then) {
    if (fate_->peer_lost) C10_THROW_ERROR(DistBackendError, "remote process exited");
    auto work = c10::make_intrusive<Pending>();
    work->complete = [then,
                      transfer = std::shared_ptr(wire_->Start(batch.sends, batch.receives, 1))] {
      transfer->Wait();
      then();
    };
    return work;
  }

  void Close(std::atomic<bool>& called) const {
    called = true;
    if (fate_->closing) fate_->closing->wait();
  }

  std::unique_ptr<Transport> wire_;
  std::shared_ptr<Fate> fate_;
  std::optional<Batch> batch_;
};

std::unique_ptr<Transport> OverStrictBackend(std::unique_ptr<Transport> wire,
                                             const std::shared_ptr<Fate>& fate,
                                             std::chrono::milliseconds patience = kTimeout) {
  return MakeBackendTransport(c10::make_intrusive<StrictBackend>(std::move(wire), fate),
                              {.reduce_scatter = true, .patience = patience});
}

// A CPU's tensors on a transport for a GPU's, with the ranks' agreement on one that has tags.
class WithTaggedAgreement : public Transport {
 public:
  WithTaggedAgreement(std::unique_ptr<Transport> data, std::unique_ptr<Transport> agreement)
      : data_(std::move(data)), agreement_(std::move(agreement)) {}

  int rank() const override { return data_->rank(); }
  int size() const override { return data_->size(); }
  at::Device device() const override { return data_->device(); }
  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    return (tag == 0 ? agreement_ : data_)->Start(std::move(sends), std::move(receives), tag);
  }
  std::unique_ptr<Transfer> StartAllGather(const at::Tensor& unsharded) override {
    return data_->StartAllGather(unsharded);
  }
  bool has_reduce_scatter() const override { return data_->has_reduce_scatter(); }
  std::unique_ptr<Transfer> StartReduceScatter(const at::Tensor& unsharded) override {
    return data_->StartReduceScatter(unsharded);
  }

 private:
  std::unique_ptr<Transport> data_;
  std::unique_ptr<Transport> agreement_;
};

TEST(ChooseDevice, GivesAMachinesRanksItsGpusInTurn) {
  const GpuList two{.gpus = {{}, {}}};
  EXPECT_EQ(ChooseDevice("auto", 1, two).str(), "cuda:1");
  EXPECT_EQ(ChooseDevice("cuda", 2, two).str(), "cuda:0");
  EXPECT_EQ(ChooseDevice("cuda:1", 0, two).str(), "cuda:1");
  EXPECT_EQ(ChooseDevice("cpu", 0, two).str(), "cpu");
  EXPECT_EQ(ChooseDevice("auto", 3, {}).str(), "cpu");
  EXPECT_TRUE(Throws([&] { ChooseDevice("cuda:2", 0, two); }, {"the last GPU here is cuda:1"}));
  EXPECT_TRUE(Throws([] { ChooseDevice("cuda", 0, {.why_none = "no driver"}); }, {"no driver"}));
  for (const char* wrong : {"gpu", "cuda:", "cuda:-1", "cuda:0x", ""}) {
    EXPECT_TRUE(Throws([&] { ChooseDevice(wrong, 0, two); }, {"is not auto, cpu, cuda"})) << wrong;
  }
}

TEST(IsOutOfMemory, KnowsTheHostsAllocatorAndNothingElse) {
  EXPECT_THAT([] { at::empty(int64_t{1} << 60, at::kByte); },
              testing::Throws<std::exception>(testing::Truly(IsOutOfMemory)));
  EXPECT_THAT([] { at::empty(-1); },
              testing::Throws<std::exception>(testing::Not(testing::Truly(IsOutOfMemory))));
}

TEST(ChooseGpuRoute, TakesNcclUnlessAGpuIsShared) {
  using enum GpuLibrary;
  const std::vector<RankPlace> shared = {{"a", "1"}, {"a", "2"}, {"a", "1"}};
  EXPECT_EQ(ChooseGpuRoute(shared, kAuto).library, kGloo);
  EXPECT_FALSE(ChooseGpuRoute(shared, kAuto).spans_hosts);
  EXPECT_TRUE(Throws([&] { ChooseGpuRoute(shared, kNccl); }, {"ranks 0 and 2 share a GPU"}));
  const std::vector<RankPlace> apart = {{"a", "1"}, {"b", "2"}, {"a", "3"}};
  EXPECT_EQ(ChooseGpuRoute(apart, kAuto).library, kNccl);
  EXPECT_EQ(ChooseGpuRoute(apart, kGloo).library, kGloo);
  EXPECT_TRUE(ChooseGpuRoute(apart, kAuto).spans_hosts);
  EXPECT_TRUE(Throws([] { ChooseGpuRoute({{"a", "1"}, {"b", ""}}, kAuto); },
                     {"rank 1 on b computes on a CPU"}));
}

TEST(StagedTransport, CarriesEveryCollective) {
  RunWithStore(3, [](const Store& store, const GlooOptions& options) {
    Communicator communicator(StageThroughHost(MakeLate(ConnectGloo(store, options)), at::kCPU));
    ExpectCollectives(communicator);
  });
}

TEST(BackendTransport, CarriesEveryCollectiveAndThenShutsDown) {
  RunWithStore(3, [](const Store& store, const GlooOptions& options) {
    const auto fate = std::make_shared<Fate>();
    {
      std::unique_ptr<Transport> data = OverStrictBackend(ConnectGloo(store, options), fate);
      Communicator communicator(std::make_unique<WithTaggedAgreement>(
          std::move(data),
          ConnectGloo(c10::make_intrusive<c10d::PrefixStore>("tags", store), options)));
      ExpectCollectives(communicator);
      const at::Tensor whole = RowsOf(options.rank, 3, at::kFloat);
      communicator.ReduceScatter("sum", whole).Wait();
      EXPECT_TRUE(Near(whole[options.rank], 3 * RowsOf(1, 3, at::kFloat)[options.rank], 0));
    }
    EXPECT_TRUE(fate->shut_down);
    EXPECT_FALSE(fate->aborted);
  });
}

TEST(BackendTransport, AWarmUpChecksWhatArrives) {
  RunWithStore(3, [](const Store& store, const GlooOptions& options) {
    const auto fate = std::make_shared<Fate>();
    const auto transport = OverStrictBackend(ConnectGloo(store, options), fate);
    EXPECT_NO_THROW(WarmUp(*transport));
    fate->drops_own = true;
    EXPECT_THROW(WarmUp(*transport), Error);
  });
}

TEST(BackendTransport, AFailureIsALostPeerAndEndsInAnAbort) {
  const auto fate = std::make_shared<Fate>();
  fate->peer_lost = true;
  EXPECT_THAT([transport = OverStrictBackend(ConnectGloo({}, {}),
                                             fate)] { transport->StartAllGather(at::zeros(4)); },
              testing::ThrowsMessage<PeerLostError>(HasSubstr("remote process exited")));
  EXPECT_TRUE(fate->aborted);
  EXPECT_FALSE(fate->shut_down);
}

TEST(BackendTransport, IsAbortedAsSoonAsAPeerIsLost) {
  RunWithStore(2, [](const Store& store, const GlooOptions& options) {
    const auto fate = std::make_shared<Fate>();
    fate->peer_lost = true;
    Communicator communicator(OverStrictBackend(ConnectGloo(store, options), fate));
    EXPECT_THROW(communicator.AllGather("gather", at::zeros(4)).Wait(), PeerLostError);
    EXPECT_TRUE(fate->aborted);
  });
}

TEST(BackendTransport, DoesNotWaitForEverForABackendThatCannotClose) {
  std::promise<void> released;
  const auto fate = std::make_shared<Fate>();
  fate->closing = released.get_future().share();
  OverStrictBackend(ConnectGloo({}, {}), fate, std::chrono::milliseconds(20)).reset();
  EXPECT_GT(fate.use_count(), 1) << "the backend must outlive the call that is stuck in it";
  released.set_value();
}

// A process that has asked CUDA anything cannot use it after a fork, so a child counts.
int CountGpus() {
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(ListGpus().gpus.size()));
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFEXITED(status));
  return WEXITSTATUS(status);
}

class GpuDevice : public testing::Test {
 protected:
  void SetUp() override {
    if (gpus_ == 0) GTEST_SKIP() << "there is no GPU";
  }

  const int gpus_ = CountGpus();
  const at::Device gpu_{at::kCUDA, 0};
};

TEST_F(GpuDevice, CountsMemoryAndSurvivesRunningOutOfIt) {
  RunProcesses(1, [this](int) {
    const DeviceMemory before = MeasureMemory(gpu_);
    const at::Tensor pinned = AllocatePinned(3 << 20, gpu_).fill_(7);
    EXPECT_TRUE(pinned.is_pinned());
    const at::Tensor copy = pinned.to(gpu_, /*non_blocking=*/true);
    EXPECT_GE(MeasureMemory(gpu_).allocated, before.allocated + (3 << 20));
    EXPECT_THAT([&] { at::empty(2 * before.total, copy.options()); },
                testing::Throws<std::exception>(testing::Truly(IsOutOfMemory)));
    EXPECT_EQ(StickyError(gpu_), std::nullopt);
    EXPECT_TRUE(copy.cpu().equal(pinned));
  });
}

TEST_F(GpuDevice, AKernelsFaultIsSticky) {
  RunProcesses(1, [this](int) {
    const at::Tensor beyond = at::full({1}, 5, at::device(gpu_).dtype(at::kLong));
    EXPECT_ANY_THROW(beyond.index({beyond}).cpu());
    EXPECT_NE(StickyError(gpu_), std::nullopt);
  });
}

TEST_F(GpuDevice, RanksShareOneOverGloo) {
  RunWithStore(3, [this](const Store& store, const GlooOptions& options) {
    ExpectCollectives(*Connect(store, {.host = options, .device = gpu_}));
  });
}

TEST_F(GpuDevice, NcclCarriesEveryCollective) {
  if (gpus_ < 2) GTEST_SKIP() << "there is only one GPU";
  RunWithStore(gpus_, [](const Store& store, const GlooOptions& options) {
    ExpectCollectives(*Connect(store, {.host = options,
                                       .device = ChooseDevice("cuda", options.rank),
                                       .library = GpuLibrary::kNccl}));
  });
}

}  // namespace
}  // namespace zerod
