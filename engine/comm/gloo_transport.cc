#include "engine/comm/gloo_transport.h"

#include <sched.h>

#include <utility>
#include <vector>

#include "engine/comm/host_transport.h"
#include "engine/torch_compat/c10d.h"
#include "host/environment.h"
#include "zerod/error.h"

namespace zerod {
namespace {

template <typename Function>
void TalkTo(int peer, const Function& function) {
  try {
    function();
  } catch (const std::runtime_error& error) {
    throw PeerLostError(c10::str("lost contact with rank ", peer, ": ", error.what()));
  }
}

// Threads that start while this lives do not preempt others when they wake. Gloo's socket thread
// spins on a lock, and on a busy core it would otherwise do so in place of the lock's holder.
class PoliteThreads {
 public:
  PoliteThreads() : changed_(sched_getscheduler(0) == SCHED_OTHER && Set(SCHED_BATCH)) {}
  PoliteThreads(const PoliteThreads&) = delete;
  PoliteThreads& operator=(const PoliteThreads&) = delete;
  ~PoliteThreads() {
    if (changed_) Set(SCHED_OTHER);
  }

 private:
  static bool Set(int policy) {
    const sched_param no_priority{};
    return sched_setscheduler(0, policy, &no_priority) == 0;
  }

  bool changed_;
};

class GlooTransfer : public Transfer {
 public:
  explicit GlooTransfer(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  void Add(int peer, c10::intrusive_ptr<c10d::Work> work) {
    works_.emplace_back(peer, std::move(work));
  }

  void Wait() override {
    for (const auto& work : works_) TalkTo(work.first, [&] { work.second->wait(timeout_); });
    works_.clear();
  }

 private:
  std::chrono::milliseconds timeout_;
  std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works_;
};

class GlooTransport : public Transport {
 public:
  GlooTransport(const c10::intrusive_ptr<c10d::Store>& store, const GlooOptions& options)
      : options_(options) {
    if (options.size == 1) return;
    const PoliteThreads polite;
    const std::string address = Variable("GLOO_SOCKET_IFNAME").empty() ? options.address : "";
    group_ = MakeGlooBackend(store, options.rank, options.size, address, options.timeout);
  }

  int rank() const override { return options_.rank; }
  int size() const override { return options_.size; }
  at::Device device() const override { return at::kCPU; }

  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    auto transfer = std::make_unique<GlooTransfer>(options_.timeout);
    for (const Message& message : receives) {
      std::vector<at::Tensor> data = {message.data};
      TalkTo(message.peer,
             [&] { transfer->Add(message.peer, group_->recv(data, message.peer, tag)); });
    }
    for (const Message& message : sends) {
      std::vector<at::Tensor> data = {message.data};
      TalkTo(message.peer,
             [&] { transfer->Add(message.peer, group_->send(data, message.peer, tag)); });
    }
    return transfer;
  }

 private:
  GlooOptions options_;
  c10::intrusive_ptr<c10d::Backend> group_;  // Null in a world of one.
};

}  // namespace

std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const GlooOptions& options) {
  std::unique_ptr<Transport> gloo = std::make_unique<GlooTransport>(store, options);
  if (!options.shared_memory) return gloo;
  return AddSharedMemory(std::move(gloo), options.timeout);
}

}  // namespace zerod
