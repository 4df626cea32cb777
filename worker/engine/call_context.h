// What a recomputation shares with the units that run around it and inside it. Like autograd's own
// sequence numbers, it belongs to a thread and not to an engine.

#ifndef ZEROD_WORKER_ENGINE_CALL_CONTEXT_H_
#define ZEROD_WORKER_ENGINE_CALL_CONTEXT_H_

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <cstdint>
#include <mutex>
#include <utility>

namespace zerod {

struct CallContext {
  // Ticks as each unit's call begins and ends. A recomputation winds it back, so that its calls
  // have the same place in the forward pass both times.
  int64_t clock = 0;
  bool will_be_recomputed = false;
  bool save_on_host = false;
};

inline thread_local CallContext call_context;

// Lets a scope use a device's random numbers, and then puts them back as they were.
class BorrowedGenerator {
 public:
  explicit BorrowedGenerator(at::Device device)
      : generator_(at::globalContext().defaultGenerator(device)), state_(generator_.get_state()) {}
  BorrowedGenerator(const BorrowedGenerator&) = delete;
  BorrowedGenerator& operator=(const BorrowedGenerator&) = delete;
  ~BorrowedGenerator() { SetState(state_); }

  void SetSeed(uint64_t seed) {
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_current_seed(seed);
  }
  void SetState(const at::Tensor& state) {
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(state);
  }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_ENGINE_CALL_CONTEXT_H_
