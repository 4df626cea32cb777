#include "engine/comm/backend_transport.h"

#include <atomic>
#include <exception>
#include <functional>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "engine/device/device.h"
#include "engine/torch_compat/c10d.h"
#include "zerod/error.h"

namespace zerod {
namespace {

// NCCL lacks some of LibTorch's types.
at::Tensor Bytes(const at::Tensor& tensor) { return tensor.view(-1).view(at::kByte); }

// Whether it returned in time, without throwing. Otherwise it may still be running.
bool RunWithin(std::chrono::milliseconds patience, std::function<void()> function) {
  std::promise<bool> outcome;
  std::future<bool> succeeded = outcome.get_future();
  std::thread([outcome = std::move(outcome), function = std::move(function)]() mutable {
    bool ok = true;
    try {
      function();
    } catch (const std::exception&) {
      ok = false;
    }
    function = nullptr;  // What it owns may block as it is destroyed.
    outcome.set_value(ok);
  }).detach();
  return succeeded.wait_for(patience) == std::future_status::ready && succeeded.get();
}

// What a transport and its transfers share.
struct Link {
  // A failure of the library follows from a peer's, unless this rank's device is at fault.
  template <typename Function>
  auto Call(const Function& function) {
    try {
      return function();
    } catch (const c10::DistError& error) {
      failed = true;
      if (IsOutOfMemory(error) || StickyError(device)) throw;
      throw PeerLostError(c10::str("lost contact with a rank: ", error.what_without_backtrace()));
    } catch (...) {
      failed = true;
      throw;
    }
  }

  at::Device device;
  std::atomic<bool> failed = false;
};

class BackendTransfer : public Transfer {
 public:
  BackendTransfer(std::shared_ptr<Link> link, c10::intrusive_ptr<c10d::Work> work,
                  std::vector<at::Tensor> tensors)
      : link_(std::move(link)), work_(std::move(work)), tensors_(std::move(tensors)) {}

  // One that is dropped may still write to its tensors, so the current stream must not reuse them.
  ~BackendTransfer() override {
    try {
      if (work_ && !link_->device.is_cpu() && !link_->failed) work_->wait();
    } catch (const std::exception&) {
      link_->failed = true;
    }
  }

  // With a timeout, wait() would hold the host back too.
  void Wait() override {
    if (work_) link_->Call([this] { work_->wait(); });
    work_.reset();
    tensors_.clear();
  }

 private:
  std::shared_ptr<Link> link_;
  c10::intrusive_ptr<c10d::Work> work_;  // Null if there was nothing to do.
  std::vector<at::Tensor> tensors_;      // The work of a batch of messages keeps none.
};

class BackendTransport : public Transport {
 public:
  BackendTransport(c10::intrusive_ptr<c10d::Backend> backend, const BackendOptions& options)
      : backend_(std::move(backend)),
        options_(options),
        link_(std::make_shared<Link>(options.device)) {}
  BackendTransport(const BackendTransport&) = delete;
  BackendTransport& operator=(const BackendTransport&) = delete;

  // An abort could drop what this rank has sent and a peer has yet to get, so it is the last
  // resort.
  ~BackendTransport() override {
    if (options_.borrowed) return;
    const bool orderly =
        !link_->failed && std::uncaught_exceptions() == 0 &&
        RunWithin(options_.patience, [device = options_.device] { Synchronize(device); });
    RunWithin(options_.patience, [orderly, backend = std::move(backend_)] {
      if (orderly) {
        backend->shutdown();
      } else {
        backend->abort();
      }
    });
  }

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }
  at::Device device() const override { return options_.device; }

  // As one batch, in which no message waits for another: two ranks that each sent first would.
  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int /*tag*/) override {
    std::vector<at::Tensor> held;
    const auto hold = [&held](const Message& message) {
      return std::vector{held.emplace_back(Bytes(message.data))};
    };
    auto work = link_->Call([&] {
      backend_->startCoalescing();
      for (const Message& message : sends) {
        std::vector<at::Tensor> data = hold(message);
        backend_->send(data, message.peer, /*tag=*/0);
      }
      for (const Message& message : receives) {
        std::vector<at::Tensor> data = hold(message);
        backend_->recv(data, message.peer, /*tag=*/0);
      }
      return backend_->endCoalescing();
    });
    return std::make_unique<BackendTransfer>(link_, std::move(work), std::move(held));
  }

  std::unique_ptr<Transfer> StartAllGather(const at::Tensor& unsharded) override {
    at::Tensor all = Bytes(unsharded);
    at::Tensor own = OwnPart(all);
    c10d::AllgatherOptions options;
    options.asyncOp = true;
    auto work = link_->Call([&] { return AllGatherSingle(*backend_, all, own, options); });
    return std::make_unique<BackendTransfer>(link_, std::move(work), std::vector{unsharded});
  }

  bool has_reduce_scatter() const override { return options_.reduce_scatter; }

  std::unique_ptr<Transfer> StartReduceScatter(const at::Tensor& unsharded) override {
    at::Tensor all = unsharded.view(-1);
    at::Tensor own = OwnPart(all);
    c10d::ReduceScatterOptions options;
    options.asyncOp = true;
    auto work = link_->Call([&] { return ReduceScatterSingle(*backend_, own, all, options); });
    return std::make_unique<BackendTransfer>(link_, std::move(work), std::vector{unsharded});
  }

  // Not left to the destructor: freeing pinned memory, which comes first, waits for the device.
  void Abort() override {
    link_->failed = true;
    RunWithin(options_.patience, [backend = backend_] { backend->abort(); });
  }

 private:
  // At this place NCCL works in place.
  at::Tensor OwnPart(const at::Tensor& flat) const {
    const int64_t length = flat.numel() / size();
    return flat.narrow(0, rank() * length, length);
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  BackendOptions options_;
  std::shared_ptr<Link> link_;
};

}  // namespace

std::unique_ptr<Transport> MakeBackendTransport(c10::intrusive_ptr<c10d::Backend> backend,
                                                const BackendOptions& options) {
  return std::make_unique<BackendTransport>(std::move(backend), options);
}

}  // namespace zerod
