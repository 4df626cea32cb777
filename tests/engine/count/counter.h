// Counts what a GPU would be asked to do, on the late device, and computes nothing. zerod's own
// kernels go through their CUDA launch code. Each of LibTorch's operations counts as one launch,
// although its attention takes several.

#ifndef ZEROD_TESTS_ENGINE_COUNT_COUNTER_H_
#define ZEROD_TESTS_ENGINE_COUNT_COUNTER_H_

#include <cstdint>
#include <functional>

#include "zerod/world.h"

namespace zerod {

struct Count {
  int64_t launches = 0;
  int64_t bytes = 0;  // Read and written, outside matrix products and attention.
  int64_t host_waits = 0;
  int64_t transfers = 0;           // Between the devices: messages sent, or NCCL's own collectives.
  int64_t agreement_messages = 0;  // Sent by the host, only to compare the ranks' collectives.
  int64_t other_messages = 0;      // Sent by the host.
};

// For the whole process and for good, so call it in a child.
void InstallCounter();

// One rank of `size`, whose peers agree with all that it does. Beyond 8 they span hosts.
World CountedWorld(int size);

Count CountOf(const std::function<void()>& work);

}  // namespace zerod

#endif  // ZEROD_TESTS_ENGINE_COUNT_COUNTER_H_
