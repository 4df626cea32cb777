// Arrays on disk, behind a fixed pool of buffers. Each buffer holds a tile of one array, which is
// read and written in one request, on libuv's threads and past the page cache. Those threads work
// in any container, where io_uring is often forbidden.
//
// The files have no names, so they go with the process, however it ends.

#ifndef ZEROD_ENGINE_STATE_DISK_H_
#define ZEROD_ENGINE_STATE_DISK_H_

#include <cstdint>
#include <filesystem>
#include <memory>

#include "engine/state/flat_array.h"

namespace zerod {

// It and its arrays are for one thread at a time. After an I/O error, any use of them throws Error.
class Disk {
 public:
  // In elements: a multiple of 4096.
  explicit Disk(int64_t tile);

  // Zeros. The room is reserved at once, and `folder` is created.
  FlatArray Allocate(const std::filesystem::path& folder, int64_t numel, at::ScalarType dtype);

  struct Traffic {
    int64_t reserved = 0;  // In bytes, like the rest.
    int64_t read = 0;
    int64_t written = 0;
  };
  Traffic traffic() const;

 private:
  class Cache;
  class Array;

  std::shared_ptr<Cache> cache_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_DISK_H_
