#include "tests/engine/support/late_device/device.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "tests/engine/support/late_device/queues.h"

namespace zerod::late {
namespace {

// All ones is a NaN in every floating type.
void* Poison(void* memory, size_t bytes) {
  return dry_run != nullptr ? memory : std::memset(memory, 0xff, bytes);
}

size_t RoundUp(size_t bytes) { return (bytes / 256 + 1) * 256; }

// It never goes back to the system, since work that is wrongly late still touches it.
void* NewMemory(size_t bytes) {
  return Poison(std::aligned_alloc(256, RoundUp(bytes)), RoundUp(bytes));
}

class DeviceAllocator : public c10::Allocator {
 public:
  static DeviceAllocator& Get() {
    static DeviceAllocator allocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    const Kind kind{Queues::current, RoundUp(bytes)};
    std::vector<void*>& free = free_[kind];
    if (free.empty()) kinds_[free.emplace_back(NewMemory(bytes))] = kind;
    void* const memory = free.back();
    free.pop_back();
    return {memory, memory, &Free, kDevice};
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "no lazy clones");
  }

  void PoisonFree() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [kind, blocks] : free_) {
      for (void* memory : blocks) Poison(memory, kind.second);
    }
  }

  std::vector<int64_t> FreeSizes() {
    const std::scoped_lock lock(mutex_);
    std::vector<int64_t> sizes;
    for (const auto& [kind, blocks] : free_) {
      if (kind.first != Queues::current) continue;
      sizes.insert(sizes.end(), blocks.size(), static_cast<int64_t>(kind.second) - 1);
    }
    return sizes;
  }

 private:
  using Kind = std::pair<int, size_t>;  // The stream and the size.

  static void Free(void* memory) {
    const std::scoped_lock lock(Get().mutex_);
    Get().free_[Get().kinds_.at(memory)].push_back(memory);
  }

  std::mutex mutex_;
  std::map<void*, Kind> kinds_;
  std::map<Kind, std::vector<void*>> free_;
};

// As LibTorch's, it lets a copy finish after its tensor is gone.
class PinnedAllocator : public c10::Allocator {
 public:
  static PinnedAllocator& Get() {
    static PinnedAllocator allocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    auto* const memory = static_cast<char*>(NewMemory(bytes));
    begins_by_end_[memory + bytes] = memory;
    return {memory, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool Owns(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = begins_by_end_.upper_bound(address);
    return found != begins_by_end_.end() && found->second <= address;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, const void*> begins_by_end_;
};

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(c10::Device) const override { return Numbered(Queues::current); }
  c10::Stream getDefaultStream(c10::Device) const override { return Numbered(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    return Numbered(1 + taken_++ % (kTransportStream - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return Numbered(std::exchange(Queues::current, Number(stream)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Queues::Get().WaitOnHost(Queues::Get().End(Number(stream)));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Point;
    *static_cast<Point*>(*event) = Queues::Get().End(Number(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    Queues::Get().Block(Number(stream), *static_cast<Point*>(event));
  }
  void synchronizeEvent(void* event) const override {
    Queues::Get().WaitOnHost(*static_cast<Point*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Point*>(event);
  }

 private:
  static c10::Stream Numbered(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static int Number(const c10::Stream& stream) { return static_cast<int>(stream.id()); }

  mutable int taken_ = 0;
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator_; }
  bool isPinnedPtr(const void* address) const override { return IsPinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::Get(); }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator();
};

}  // namespace

void InstallDevice() {
  // LibTorch would take pinned memory from a real GPU first.
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  static const Guard kGuard;
  static Hooks hooks;
  c10::register_privateuse1_backend("late");
  c10::impl::registerDeviceGuard(kDevice.type(), &kGuard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  c10::SetAllocator(kDevice.type(), &DeviceAllocator::Get());
  InstallOperations();
}

void Restart(int laggard) {
  Queues::Get().SetLaggard(laggard);
  DeviceAllocator::Get().PoisonFree();
}

std::vector<at::Tensor> TakeFreeMemory() {
  std::vector<at::Tensor> taken;
  for (const int64_t bytes : DeviceAllocator::Get().FreeSizes()) {
    taken.push_back(at::empty(bytes, at::device(kDevice).dtype(at::kByte)));
  }
  return taken;
}

at::Tensor AllocatePinned(int64_t bytes) {
  return at::from_blob(
      PinnedAllocator::Get().allocate(bytes).get(), {bytes},
      [bytes](void* memory) { Poison(memory, bytes); }, at::kByte);
}

bool IsPinned(const void* address) { return PinnedAllocator::Get().Owns(address); }

at::Tensor Alias(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

}  // namespace zerod::late
