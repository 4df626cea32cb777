#include "engine/comm/shared_memory.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <utility>

#include "core/shard_layout.h"

namespace zerod {

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Create() {
  constexpr int64_t kFileBytes = int64_t{1} << 62;
  // Passing the limit would be a signal, and not an error.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < rlim_t{kFileBytes}) {
    return absl::FailedPreconditionError("the size of files is limited (ulimit -f)");
  }
  Descriptor file(memfd_create("zerod", MFD_CLOEXEC));
  if (!file.valid() || ftruncate(file.get(), kFileBytes) != 0) {
    return absl::ErrnoToStatus(errno, "memfd_create");
  }
  return std::make_shared<SharedMemory>(std::move(file));
}

at::Tensor SharedMemory::Allocate(int64_t bytes) {
  const int64_t page = getpagesize();
  const int64_t length = std::max<int64_t>(1, DivideUp(bytes, page)) * page;
  void* data = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    data =
        mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file_.get(), end_);
    if (data == MAP_FAILED) throw std::bad_alloc();
    blocks_[reinterpret_cast<uintptr_t>(data)] = {std::exchange(end_, end_ + length), length};
  }
  return at::from_blob(
      data, {bytes}, [self = shared_from_this()](void* block) { self->Free(block); }, at::kByte);
}

std::optional<int64_t> SharedMemory::Find(const at::Tensor& tensor) const {
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const std::scoped_lock lock(mutex_);
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(next);
  const auto within = static_cast<int64_t>(address - start);
  return within < block.bytes ? std::optional(block.offset + within) : std::nullopt;
}

void SharedMemory::Free(void* data) {
  const std::scoped_lock lock(mutex_);
  const Block block = blocks_.extract(reinterpret_cast<uintptr_t>(data)).mapped();
  munmap(data, block.bytes);
  if (getpid() != owner_) return;  // A forked child shares the file, which its parent still uses.
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block.offset, block.bytes);
}

}  // namespace zerod
