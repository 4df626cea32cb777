// A run of elements, wherever they are kept: in a flat tensor, on disk, or packed into fewer bits.
// Like a tensor it is a handle, and its slices share its elements.

#ifndef ZEROD_ENGINE_STATE_FLAT_ARRAY_H_
#define ZEROD_ENGINE_STATE_FLAT_ARRAY_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/shard_layout.h"

namespace zerod {

// After kWrite, what the user did not write is undefined.
enum class Intent { kRead, kWrite, kUpdate };

class FlatArray {
 public:
  using User = absl::FunctionRef<void(const at::Tensor&)>;

  // Keeps elements that are in no tensor, and lends them a tile at a time, in host memory.
  class Store {
   public:
    virtual ~Store() = default;
    virtual int64_t tile() const = 0;
    virtual bool on_disk() const = 0;
    // `part` lies within a tile, and the tensor is valid only in `use`.
    virtual void Visit(Range part, Intent intent, User use) = 0;
    // `part` is about to be read.
    virtual void Prefetch(Range /*part*/) {}
    // All elements are dead, so they need not be read or written.
    virtual void Forget() {}
  };

  FlatArray() = default;
  FlatArray(at::Tensor memory);  // NOLINT(google-explicit-constructor)
  FlatArray(std::shared_ptr<Store> store, int64_t numel, at::ScalarType dtype)
      : store_(std::move(store)), range_{0, numel}, dtype_(dtype) {}

  bool defined() const { return store_ || memory_.defined(); }
  bool in_memory() const { return !store_; }
  bool on_disk() const { return store_ && store_->on_disk(); }
  int64_t numel() const { return range_.size(); }
  at::ScalarType dtype() const { return dtype_; }
  // Of its tiles.
  at::Device device() const { return store_ ? at::kCPU : memory_.device(); }
  // Only if it is in_memory().
  const at::Tensor& memory() const;

  FlatArray Narrow(int64_t offset, int64_t count) const;
  // The tensor itself, or else a copy.
  at::Tensor Read() const;
  // Converts, too. It makes the host wait for a device.
  void CopyFrom(const FlatArray& source) const;
  void Prefetch() const;
  void Forget() const;

 private:
  friend class Sweep;

  at::Tensor memory_;
  std::shared_ptr<Store> store_;
  Range range_;
  at::ScalarType dtype_ = at::kFloat;
};

// Goes through arrays side by side, a tile at a time, while a disk reads ahead and writes behind.
// What is all in memory is one tile.
class Sweep {
 public:
  struct Use {
    FlatArray array;  // If it is undefined, so are its tiles.
    Intent intent = Intent::kRead;
  };
  using Visitor = std::function<void(Range part, std::span<const at::Tensor> tiles)>;

  // The arrays have the length of the first.
  Sweep& Add(std::vector<Use> uses, Visitor visit);
  Sweep& Then(std::function<void()> action);
  // Does all that was added, in that order.
  void Run();

 private:
  struct Job {
    std::vector<Use> uses;
    Visitor visit;
  };
  struct Step {
    size_t job;
    Range part;
  };

  void Visit(const Step& step, std::vector<at::Tensor>& tiles) const;

  std::vector<Job> jobs_;
  std::vector<Step> steps_;
};

// `part` of what holds `held`.
inline at::Tensor Slice(const at::Tensor& flat, Range held, Range part) {
  return flat.narrow(0, part.begin - held.begin, part.size());
}
inline FlatArray Slice(const FlatArray& flat, Range held, Range part) {
  return flat.Narrow(part.begin - held.begin, part.size());
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_FLAT_ARRAY_H_
