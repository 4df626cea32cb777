#include "engine/device/tensor_heap.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <new>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/shard_layout.h"

namespace zerod {
namespace {

constexpr int64_t kSmallest = int64_t{1} << 16;
constexpr int64_t kAlignment = 256;
// Address space is taken in pieces so large that one seldom ends. Only what is used takes memory.
constexpr int64_t kLargestRegion = int64_t{1} << 36;

class TensorHeap : public c10::Allocator {
 public:
  // Never destroyed, since static tensors may outlive it.
  static TensorHeap& Get() {
    static auto* const heap = new TensorHeap();
    return *heap;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const auto wanted = static_cast<int64_t>(bytes);
    if (wanted < kSmallest) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* const data = Take(DivideUp(wanted, kAlignment) * kAlignment);
    return {data, data, [](void* block) { Get().Give(static_cast<char*>(block)); }, c10::kCPU};
  }

  // oneDNN's scratch space comes through here.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) {
      if (!Get().Give(static_cast<char*>(block))) {
        c10::GetDefaultCPUAllocator()->raw_deallocate(block);
      }
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // The smallest gap that fits, and of those the lowest.
  char* Take(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (gaps_by_size_.lower_bound({bytes, nullptr}) == gaps_by_size_.end()) AddRegion(bytes);
    const auto [size, start] = *gaps_by_size_.lower_bound({bytes, nullptr});
    RemoveGap(start);
    if (size > bytes) AddGap(start + bytes, size - bytes);
    used_[start] = bytes;
    return start;
  }

  // Returns whether the block was this heap's.
  bool Give(char* start) {
    const std::scoped_lock lock(mutex_);
    const auto block = used_.extract(start);
    if (!block) return false;
    int64_t bytes = block.mapped();
    if (gaps_.contains(start + bytes)) bytes += RemoveGap(start + bytes);
    if (auto before = gaps_.lower_bound(start); before != gaps_.begin()) {
      --before;
      if (before->first + before->second == start) {
        start = before->first;
        bytes += RemoveGap(start);
      }
    }
    AddGap(start, bytes);
    return true;
  }

  void AddRegion(int64_t least) {
    for (int64_t bytes = std::max(kLargestRegion, least); bytes >= least; bytes /= 2) {
      void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (start == MAP_FAILED) continue;
      madvise(start, bytes, MADV_HUGEPAGE);
      return AddGap(static_cast<char*>(start), bytes / kAlignment * kAlignment);
    }
    throw std::bad_alloc();
  }

  void AddGap(char* start, int64_t bytes) {
    gaps_[start] = bytes;
    gaps_by_size_.emplace(bytes, start);
  }

  int64_t RemoveGap(char* start) {
    const int64_t bytes = gaps_.extract(start).mapped();
    gaps_by_size_.erase({bytes, start});
    return bytes;
  }

  std::mutex mutex_;
  std::unordered_map<char*, int64_t> used_;
  std::map<char*, int64_t> gaps_;
  std::set<std::pair<int64_t, char*>> gaps_by_size_;
};

}  // namespace

void InstallTensorHeap() { c10::SetCPUAllocator(&TensorHeap::Get(), /*priority=*/1); }

bool AllocatorKeepsMemory(c10::Device device) {
  return !device.is_cpu() || c10::GetCPUAllocator() == &TensorHeap::Get();
}

}  // namespace zerod
