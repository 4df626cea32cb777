#ifndef ZEROD_TESTS_ENGINE_KERNELS_EMULATION_H_
#define ZEROD_TESTS_ENGINE_KERNELS_EMULATION_H_

#include <c10/core/Allocator.h>

#include <cstdint>

namespace zerod {

// Every byte of a guard. It is NaN in any floating type, so reading one shows too.
inline constexpr uint8_t kGuardByte = 0xff;

// While it lives, tensors on the CPU get the CUDA kernels, emulated.
class EmulatedGpu {
 public:
  // A `narrow` GPU has grids of 3 blocks at most, and runs their threads from last to first.
  explicit EmulatedGpu(bool narrow);
  EmulatedGpu(const EmulatedGpu&) = delete;
  EmulatedGpu& operator=(const EmulatedGpu&) = delete;
  ~EmulatedGpu();
};

// While it lives, new tensors on the CPU are full of kGuardByte, and lie between guards. The test
// fails if one is freed with a guard changed.
class GuardedMemory {
 public:
  GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

 private:
  c10::Allocator* before_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_ENGINE_KERNELS_EMULATION_H_
