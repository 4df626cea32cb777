#include "worker/engine/buffer_pool.h"

#include <ATen/ATen.h>

#include <map>
#include <mutex>
#include <utility>

namespace zerod {

// A transport's thread may drop the last reference to a tensor, hence the mutex.
struct BufferPool::Blocks {
  std::mutex mutex;
  std::multimap<int64_t, at::Tensor> unused;  // By size.
  int64_t bytes = 0;
};

BufferPool::BufferPool(at::Device device, Source source)
    : device_(device), source_(std::move(source)), blocks_(std::make_shared<Blocks>()) {}

at::Tensor BufferPool::Borrow(int64_t numel, at::ScalarType dtype) {
  const int64_t bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  at::Tensor block;
  {
    const std::scoped_lock lock(blocks_->mutex);
    // A small request must not take the block that a large one is about to need.
    const auto fit = blocks_->unused.lower_bound(bytes);
    if (fit != blocks_->unused.end() && fit->first <= bytes + bytes / 2) {
      block = std::move(blocks_->unused.extract(fit).mapped());
    }
  }
  return Lend(block.defined() ? block : NewBlock(bytes), numel, dtype);
}

at::Tensor BufferPool::Allocate(int64_t numel, at::ScalarType dtype) {
  const int64_t bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  return Lend(NewBlock(bytes), numel, dtype).zero_();
}

void BufferPool::Trim() {
  const std::scoped_lock lock(blocks_->mutex);
  for (const auto& [bytes, block] : blocks_->unused) blocks_->bytes -= bytes;
  blocks_->unused.clear();
}

int64_t BufferPool::bytes() const {
  const std::scoped_lock lock(blocks_->mutex);
  return blocks_->bytes;
}

at::Tensor BufferPool::NewBlock(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  at::Tensor raw = source_ ? source_(bytes) : at::Tensor();
  if (!raw.defined()) raw = at::empty(bytes + kAlignment, at::device(device_).dtype(at::kByte));
  const std::scoped_lock lock(blocks_->mutex);
  blocks_->bytes += bytes;
  return raw.narrow(0, -reinterpret_cast<intptr_t>(raw.data_ptr()) & (kAlignment - 1), bytes);
}

at::Tensor BufferPool::Lend(at::Tensor block, int64_t numel, at::ScalarType dtype) {
  void* const data = block.data_ptr();
  auto give_back = [block = std::move(block), pool = std::weak_ptr(blocks_)](void*) {
    if (const std::shared_ptr<Blocks> blocks = pool.lock()) {
      const std::scoped_lock lock(blocks->mutex);
      blocks->unused.emplace(block.numel(), block);
    }
  };
  return at::from_blob(data, {numel}, std::move(give_back), at::device(device_).dtype(dtype));
}

}  // namespace zerod
