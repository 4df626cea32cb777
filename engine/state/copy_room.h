#ifndef ZEROD_ENGINE_STATE_COPY_ROOM_H_
#define ZEROD_ENGINE_STATE_COPY_ROOM_H_

#include <sys/mman.h>

#include <cstddef>
#include <thread>

namespace zerod {

// Host memory for a save's copy. The first touch of a page costs many times the copy itself, so the
// pages are huge and stay mapped between saves. While idle they are the kernel's to take back.
class CopyRoom {
 public:
  CopyRoom() = default;
  CopyRoom(const CopyRoom&) = delete;
  CopyRoom& operator=(const CopyRoom&) = delete;
  ~CopyRoom() {
    toucher_ = {};
    Unmap();
  }

  // Null if there is no room.
  char* Occupy(size_t bytes) {
    toucher_ = {};
    if (bytes > bytes_) {
      Unmap();
      void* memory =
          mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (memory == MAP_FAILED) return nullptr;
      madvise(memory, bytes, MADV_HUGEPAGE);
      memory_ = static_cast<char*>(memory);
      bytes_ = bytes;
    }
    return memory_;
  }

  // Touches the pages of the first copy ahead of it, on another thread.
  void Prepare(size_t bytes) {
    if (memory_ != nullptr || Occupy(bytes) == nullptr) return;
    toucher_ = std::jthread([this](const std::stop_token& stop) {
      constexpr size_t kSmallestPage = 4096;
      for (size_t i = 0; i < bytes_ && !stop.stop_requested(); i += kSmallestPage) memory_[i] = 1;
      if (!stop.stop_requested()) Vacate();
    });
  }

  void Vacate() {
    if (memory_ != nullptr) madvise(memory_, bytes_, MADV_FREE);
  }

 private:
  void Unmap() {
    if (memory_ != nullptr) munmap(memory_, bytes_);
    memory_ = nullptr;
    bytes_ = 0;
  }

  char* memory_ = nullptr;
  size_t bytes_ = 0;
  std::jthread toucher_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_COPY_ROOM_H_
