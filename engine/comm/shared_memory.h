// Memory that other processes on this host can read: one sparse file with no name. It takes no
// room in /dev/shm, and goes with the last process that has it open, however that ends.

#ifndef ZEROD_ENGINE_COMM_SHARED_MEMORY_H_
#define ZEROD_ENGINE_COMM_SHARED_MEMORY_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/statusor.h"
#include "storage/descriptor.h"

namespace zerod {

// Thread-safe.
class SharedMemory : public std::enable_shared_from_this<SharedMemory> {
 public:
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Create();
  explicit SharedMemory(Descriptor file) : file_(std::move(file)) {}

  int descriptor() const { return file_.get(); }

  // Bytes on a page boundary, which are freed with the tensor. Throws std::bad_alloc.
  at::Tensor Allocate(int64_t bytes);
  // Where in the file a contiguous tensor lies, if it does.
  std::optional<int64_t> Find(const at::Tensor& tensor) const;

 private:
  struct Block {
    int64_t offset;
    int64_t bytes;
  };

  void Free(void* data);

  Descriptor file_;
  const pid_t owner_ = getpid();
  mutable std::mutex mutex_;
  std::map<uintptr_t, Block> blocks_;  // By address.
  int64_t end_ = 0;                    // An offset is used once: the file is all but endless.
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_SHARED_MEMORY_H_
