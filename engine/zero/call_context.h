// What a recomputation shares with the units that run around it and inside it. Like autograd's own
// sequence numbers, it belongs to a thread and not to an engine.

#ifndef ZEROD_ENGINE_ZERO_CALL_CONTEXT_H_
#define ZEROD_ENGINE_ZERO_CALL_CONTEXT_H_

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace zerod {

struct CallContext {
  // Ticks as each unit's call begins and ends. A recomputation winds it back, so that its calls
  // have the same place in the forward pass both times.
  int64_t clock = 0;
  bool will_be_recomputed = false;
  bool save_on_host = false;
  at::Device device = at::kCPU;  // Of the engine whose unit is running.
};

inline thread_local CallContext call_context;

// The random numbers of a device, and of the CPU, which code that runs on a GPU may draw from too.
class RandomState {
 public:
  explicit RandomState(at::Device device) {
    Add(at::kCPU);
    if (!device.is_cpu()) Add(device);
  }

  void Restore() {
    for (auto& [generator, state] : states_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

 protected:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;

 private:
  void Add(at::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  }
};

// Lets a scope use those random numbers, and then puts them back as they were.
class BorrowedGenerator : private RandomState {
 public:
  explicit BorrowedGenerator(at::Device device) : RandomState(device) {}
  BorrowedGenerator(const BorrowedGenerator&) = delete;
  BorrowedGenerator& operator=(const BorrowedGenerator&) = delete;
  ~BorrowedGenerator() { Restore(); }

  void SetSeed(uint64_t seed) {
    for (auto& [generator, state] : states_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(seed);
    }
  }
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_CALL_CONTEXT_H_
