#include "engine/zero/buffer_pool.h"

#include <ATen/ATen.h>

#include <map>
#include <mutex>
#include <utility>

namespace zerod {

struct BufferPool::Block {
  at::Tensor memory;
  Event idle;
};

// A transport's thread may drop the last reference to a tensor, hence the mutex.
struct BufferPool::Blocks {
  void GiveBack(const at::Tensor& memory, Stream last) try {
    Block block{memory, streams->Record(last)};
    const std::scoped_lock lock(mutex);
    unused.emplace(memory.numel(), std::move(block));
  } catch (const c10::Error&) {
    // The device has failed, which its next use will say. This runs in a destructor.
    const std::scoped_lock lock(mutex);
    bytes -= memory.numel();
  }

  std::shared_ptr<Streams> streams;
  std::mutex mutex;
  std::multimap<int64_t, Block> unused;  // By size, and then the longest unused first.
  int64_t bytes = 0;
};

BufferPool::BufferPool(std::shared_ptr<Streams> streams, at::Device device, Source source)
    : device_(device), source_(std::move(source)), blocks_(std::make_shared<Blocks>()) {
  blocks_->streams = std::move(streams);
}

at::Tensor BufferPool::Borrow(int64_t numel, at::ScalarType dtype, Users users) {
  const int64_t bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  Block block;
  {
    const std::scoped_lock lock(blocks_->mutex);
    // A small request must not take the block that a large one is about to need.
    const auto fit = blocks_->unused.lower_bound(bytes);
    if (fit != blocks_->unused.end() && fit->first <= bytes + bytes / 2) {
      block = std::move(blocks_->unused.extract(fit).mapped());
    }
  }
  if (!block.memory.defined()) block = NewBlock(bytes);
  Await(block, users.first);
  return Lend(std::move(block.memory), numel, dtype, users.last);
}

at::Tensor BufferPool::Allocate(int64_t numel, at::ScalarType dtype) {
  const int64_t bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  return Lend(NewBlock(bytes).memory, numel, dtype, Stream::kCompute).zero_();
}

void BufferPool::Trim() {
  const std::scoped_lock lock(blocks_->mutex);
  for (const auto& [bytes, block] : blocks_->unused) {
    Await(block, Stream::kCompute);
    blocks_->bytes -= bytes;
  }
  blocks_->unused.clear();
}

int64_t BufferPool::bytes() const {
  const std::scoped_lock lock(blocks_->mutex);
  return blocks_->bytes;
}

BufferPool::Block BufferPool::NewBlock(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  const c10::OptionalStreamGuard on_compute = blocks_->streams->Use(Stream::kCompute);
  at::Tensor raw = source_ ? source_(bytes) : at::Tensor();
  if (!raw.defined()) raw = at::empty(bytes + kAlignment, at::device(device_).dtype(at::kByte));
  const std::scoped_lock lock(blocks_->mutex);
  blocks_->bytes += bytes;
  // A device's allocator gives out memory that kCompute has yet to finish with.
  return {raw.narrow(0, -reinterpret_cast<intptr_t>(raw.data_ptr()) & (kAlignment - 1), bytes),
          device_.is_cpu() ? nullptr : blocks_->streams->Record(Stream::kCompute)};
}

void BufferPool::Await(const Block& block, Stream stream, Streams::Place place) {
  if (device_.is_cpu()) {
    blocks_->streams->AwaitOnHost(block.idle, place);
  } else {
    blocks_->streams->Await(stream, block.idle, place);
  }
}

at::Tensor BufferPool::Lend(at::Tensor memory, int64_t numel, at::ScalarType dtype, Stream last) {
  void* const data = memory.data_ptr();
  auto give_back = [memory = std::move(memory), pool = std::weak_ptr(blocks_), last](void*) {
    if (const std::shared_ptr<Blocks> blocks = pool.lock()) blocks->GiveBack(memory, last);
  };
  // With the device named twice, LibTorch does not ask the driver where `data` is. It may be null.
  return at::from_blob(data, {numel}, std::move(give_back), at::device(device_).dtype(dtype),
                       device_);
}

}  // namespace zerod
