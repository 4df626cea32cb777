#include "engine/state/disk.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uv.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <iostream>
#include <map>
#include <string>
#include <system_error>
#include <tuple>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/chunk_sizes.h"
#include "core/number_text.h"
#include "storage/descriptor.h"
#include "zerod/error.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSector = 4096;  // What direct I/O is aligned to.
constexpr int kMostExpected = kDiskBuffers / 4 * 3;

std::string ErrorText(int error) { return std::generic_category().message(error); }

struct DiskFile {
  explicit DiskFile(fs::path path) : folder(std::move(path)) {
    std::error_code error;
    fs::create_directories(folder, error);
    std::string name = folder / "zerod-XXXXXX";
    if (!error) descriptor = Descriptor(mkostemp(name.data(), O_CLOEXEC));
    if (!descriptor.valid() || unlink(name.c_str()) != 0) {
      const std::string cause = error ? error.message() : ErrorText(errno);
      throw UsageError(
          c10::str("cannot create a file in the nvme_path ", folder.native(), ": ", cause));
    }
    if (fcntl(descriptor.get(), F_SETFL, O_DIRECT) != 0) {
      std::cerr << "zerod: " << folder.native()
                << " has no direct I/O, so disk offload goes through the page cache\n";
    }
  }

  fs::path folder;
  Descriptor descriptor;
  int64_t size = 0;
};

struct DiskBuffer;

struct StoredTile {
  const DiskFile* file;
  int64_t position;
  int64_t bytes;
  bool stored = false;  // Otherwise it is zeros, unless a buffer has it.
  DiskBuffer* buffer = nullptr;
};

struct DiskBuffer {
  char* data = nullptr;
  StoredTile* tile = nullptr;
  int64_t used = 0;
  int holders = 0;
  bool expected = false;  // It was read ahead, and has not been used since.
  bool dirty = false;
  bool busy = false;
  bool writing = false;
  int64_t done = 0;  // Bytes of the request.
  uv_fs_t request{};
};

}  // namespace

class Disk::Cache {
 public:
  explicit Cache(int64_t tile) : tile_(tile) {
    void* const memory =
        mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, bytes(), MADV_HUGEPAGE);
    madvise(memory, bytes(),
            MADV_DONTFORK);  // A copy on write would lose a read that is in flight.
    for (int i = 0; i < kDiskBuffers; ++i) {
      buffers_[i].data = static_cast<char*>(memory) + bytes() / kDiskBuffers * i;
    }
    if (const int error = uv_loop_init(&loop_)) {
      munmap(memory, bytes());
      throw Error(c10::str("disk offload cannot start: ", uv_strerror(error)));
    }
    loop_.data = this;
  }
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache() {
    uv_run(&loop_, UV_RUN_DEFAULT);
    uv_loop_close(&loop_);
    munmap(buffers_[0].data, bytes());
  }

  int64_t tile() const { return tile_; }
  Traffic traffic() const { return traffic_; }

  std::span<StoredTile> Reserve(const fs::path& folder, int64_t numel, int64_t width) {
    DiskFile& file = files_.try_emplace(folder, folder).first->second;
    const int64_t begin = file.size;
    std::vector<StoredTile>& tiles = tiles_.emplace_back();
    for (int64_t first = 0; first < numel; first += tile_) {
      tiles.push_back(
          {&file, file.size, DivideUp(std::min(tile_, numel - first) * width, kSector) * kSector});
      file.size += tiles.back().bytes;
    }
    traffic_.reserved += file.size - begin;
    if (numel > 0 && fallocate(file.descriptor.get(), 0, begin, file.size - begin) != 0 &&
        errno != EOPNOTSUPP) {
      const std::string cause = ErrorText(errno);
      throw Error(c10::str("disk offload needs more room in ", folder.native(), ": after ",
                           ShortCount(begin), "B, this rank cannot reserve more (", cause, ")"));
    }
    return tiles;
  }

  void Prefetch(StoredTile& tile) {
    if (tile.buffer == nullptr && tile.stored) Assign(tile, /*read=*/true);
    if (tile.buffer != nullptr) Touch(*tile.buffer, /*expected=*/true);
  }

  // Until Release(). If `replaces`, all of the tile is about to be written.
  char* Hold(StoredTile& tile, Intent intent, bool replaces) {
    if (tile.buffer == nullptr) {
      Assign(tile, tile.stored && !replaces);
      if (!tile.stored && !replaces) std::memset(tile.buffer->data, 0, tile.bytes);
    }
    DiskBuffer& buffer = *tile.buffer;
    Touch(buffer, /*expected=*/false);
    WaitUntil([&] { return !buffer.busy || (intent == Intent::kRead && buffer.writing); });
    ++buffer.holders;
    buffer.dirty |= intent != Intent::kRead;
    return buffer.data;
  }

  // If more of the tile may be about to change, it is not written yet.
  void Release(StoredTile& tile, bool finished) {
    DiskBuffer& buffer = *tile.buffer;
    if (--buffer.holders == 0 && buffer.dirty && finished) Start(buffer, /*write=*/true);
  }

  void Forget(StoredTile& tile) {
    tile.stored = false;
    if (tile.buffer == nullptr) return;
    WaitUntil([&] { return !tile.buffer->busy; });
    *tile.buffer = {tile.buffer->data};
    tile.buffer = nullptr;
  }

 private:
  size_t bytes() const { return kDiskBuffers * tile_ * sizeof(float); }

  void Touch(DiskBuffer& buffer, bool expected) {
    buffer.used = ++clock_;
    buffer.expected = expected;
  }

  // It takes the buffer that has been idle longest. What was read ahead stays, unless there is so
  // much of it that the oldest is likely never to be used.
  void Assign(StoredTile& tile, bool read) {
    const bool crowded = std::ranges::count(buffers_, true, &DiskBuffer::expected) > kMostExpected;
    DiskBuffer& buffer = *std::ranges::min_element(buffers_, {}, [crowded](const DiskBuffer& b) {
      return std::tuple(b.holders, b.expected && !crowded, b.used);
    });
    TORCH_CHECK(buffer.holders == 0);
    if (buffer.dirty) Start(buffer, /*write=*/true);
    WaitUntil([&] { return !buffer.busy; });
    if (buffer.tile != nullptr) buffer.tile->buffer = nullptr;
    buffer.tile = &tile;
    tile.buffer = &buffer;
    if (read) Start(buffer, /*write=*/false);
  }

  void Start(DiskBuffer& buffer, bool write) {
    (write ? traffic_.written : traffic_.read) += buffer.tile->bytes;
    buffer.tile->stored = buffer.busy = true;
    buffer.writing = write;
    buffer.dirty = false;
    buffer.done = 0;
    Continue(buffer);
  }

  void Continue(DiskBuffer& buffer) {
    const StoredTile& tile = *buffer.tile;
    const uv_buf_t rest = uv_buf_init(buffer.data + buffer.done, tile.bytes - buffer.done);
    buffer.request.data = &buffer;
    const int refused = (buffer.writing ? uv_fs_write : uv_fs_read)(
        &loop_, &buffer.request, tile.file->descriptor.get(), &rest, 1, tile.position + buffer.done,
        [](uv_fs_t* request) {
          uv_fs_req_cleanup(request);
          static_cast<Cache*>(request->loop->data)
              ->Finish(*static_cast<DiskBuffer*>(request->data), request->result);
        });
    if (refused != 0) Finish(buffer, refused);
  }

  void Finish(DiskBuffer& buffer, int64_t result) {
    if (result > 0) buffer.done += result;
    if (result > 0 && buffer.done < buffer.tile->bytes) return Continue(buffer);
    buffer.busy = false;
    if (result > 0 || !failure_.empty()) return;
    failure_ =
        c10::str("disk offload cannot ", buffer.writing ? "write" : "read", " its file in ",
                 buffer.tile->file->folder.native(), ": ",
                 result == 0 ? "it has been cut short" : ErrorText(static_cast<int>(-result)));
  }

  template <typename Condition>
  void WaitUntil(const Condition& condition) {
    while (!condition()) uv_run(&loop_, UV_RUN_ONCE);
    if (!failure_.empty()) throw Error(failure_);
  }

  const int64_t tile_;
  uv_loop_t loop_{};
  std::map<fs::path, DiskFile> files_;
  std::vector<std::vector<StoredTile>> tiles_;  // By array.
  std::array<DiskBuffer, kDiskBuffers> buffers_;
  int64_t clock_ = 0;
  Traffic traffic_;
  std::string failure_;
};

class Disk::Array : public FlatArray::Store {
 public:
  Array(std::shared_ptr<Cache> cache, const fs::path& folder, int64_t numel, at::ScalarType dtype)
      : cache_(std::move(cache)),
        tiles_(cache_->Reserve(folder, numel, static_cast<int64_t>(at::elementSize(dtype)))),
        numel_(numel),
        dtype_(dtype) {}

  int64_t tile() const override { return cache_->tile(); }
  bool on_disk() const override { return true; }

  void Visit(Range part, Intent intent, FlatArray::User use) override {
    const int64_t index = part.begin / tile();
    const Range whole{index * tile(), std::min(numel_, (index + 1) * tile())};
    char* const data = cache_->Hold(tiles_[index], intent,
                                    intent == Intent::kWrite && part.size() == whole.size());
    const absl::Cleanup release = [&] { cache_->Release(tiles_[index], part.end == whole.end); };
    use(Slice(at::from_blob(data, {whole.size()}, dtype_), whole, part));
  }

  void Prefetch(Range part) override {
    const int64_t first = part.begin / tile();
    const int64_t end = std::min(DivideUp(part.end, tile()), first + kMostExpected / 2);
    for (int64_t index = first; index < end; ++index) cache_->Prefetch(tiles_[index]);
  }

  void Forget() override {
    for (StoredTile& tile : tiles_) cache_->Forget(tile);
  }

 private:
  std::shared_ptr<Cache> cache_;
  std::span<StoredTile> tiles_;
  int64_t numel_;
  at::ScalarType dtype_;
};

Disk::Disk(int64_t tile) : cache_(std::make_shared<Cache>(tile)) {}

FlatArray Disk::Allocate(const fs::path& folder, int64_t numel, at::ScalarType dtype) {
  return {std::make_shared<Array>(cache_, folder, numel, dtype), numel, dtype};
}

Disk::Traffic Disk::traffic() const { return cache_->traffic(); }

}  // namespace zerod
