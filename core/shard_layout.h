// Where parameters lie in a flat buffer, and which rank owns what.

#ifndef ZEROD_CORE_SHARD_LAYOUT_H_
#define ZEROD_CORE_SHARD_LAYOUT_H_

#include <algorithm>
#include <cstdint>

namespace zerod {

// Parameters and shards begin on a multiple of this many elements. That is at least 256 bytes, so
// matrix libraries see one alignment, and a block has the same elements on any number of ranks.
inline constexpr int64_t kBlock = 128;

// The bytes of so many elements in NF4, which are whole blocks.
constexpr int64_t Nf4Bytes(int64_t elements) { return elements / kBlock * 72; }

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Elements [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end == begin; }
  bool Contains(int64_t index) const { return index >= begin && index < end; }
  // The part of this range that is in `outer`. It lies within `outer` even when it is empty.
  Range Within(Range outer) const {
    return {std::clamp(begin, outer.begin, outer.end), std::clamp(end, outer.begin, outer.end)};
  }
  // With the padding that follows it.
  Range Padded() const { return {begin, DivideUp(end, kBlock) * kBlock}; }
};

class ShardLayout {
 public:
  explicit ShardLayout(int ranks) : ranks_(ranks) {}

  Range Append(int64_t numel) {
    const Range range{used_, used_ + numel};
    used_ = range.Padded().end;
    return range;
  }

  // All shards have one size, so the last ones may be padding.
  Range Shard(int rank) const {
    const int64_t size = DivideUp(used_, kBlock * ranks_) * kBlock;
    return {rank * size, (rank + 1) * size};
  }
  Range unsharded() const { return {0, Shard(ranks_ - 1).end}; }

 private:
  int ranks_;
  int64_t used_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_CORE_SHARD_LAYOUT_H_
