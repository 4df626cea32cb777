#include "tests/engine/kernels/emulation.h"

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "engine/kernels/backends.h"
#include "tests/engine/support/emulator/backend.h"
#include "tests/engine/support/emulator/grid.h"

namespace zerod {
namespace {

constexpr size_t kGuardBytes = 256;

class Guarded {
 public:
  explicit Guarded(size_t size) : lines_(size / sizeof(Line) + 3), size_(size) {
    std::memset(lines_.data(), kGuardByte, lines_.size() * sizeof(Line));
  }
  ~Guarded() {
    for (const uint8_t* guard : {data() - kGuardBytes, data() + size_}) {
      EXPECT_EQ(std::count(guard, guard + kGuardBytes, kGuardByte), kGuardBytes)
          << "something wrote outside a tensor of " << size_ << " bytes";
    }
  }

  uint8_t* data() { return reinterpret_cast<uint8_t*>(lines_.data() + 1); }

 private:
  struct alignas(kGuardBytes) Line {
    uint8_t bytes[kGuardBytes];
  };

  std::vector<Line> lines_;
  size_t size_;
};

struct GuardingAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto* const memory = new Guarded(size);
    return {memory->data(), memory, [](void* context) { delete static_cast<Guarded*>(context); },
            c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

EmulatedGpu::EmulatedGpu(bool narrow) {
  emulator::backwards = narrow;
  kernels::SubstituteBackend(c10::kCPU, [](c10::Device) {
    return emulator::MakeBackend(emulator::backwards ? 3 : INT32_MAX);
  });
}

EmulatedGpu::~EmulatedGpu() { kernels::SubstituteBackend(c10::kCPU, nullptr); }

GuardedMemory::GuardedMemory() : before_(c10::GetCPUAllocator()) {
  static GuardingAllocator allocator;
  c10::SetCPUAllocator(&allocator);
}

GuardedMemory::~GuardedMemory() { c10::SetCPUAllocator(before_); }

}  // namespace zerod
