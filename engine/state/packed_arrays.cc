#include "engine/state/packed_arrays.h"

#include <ATen/ATen.h>

#include <memory>
#include <utility>

#include "engine/kernels/kernels.h"

namespace zerod {
namespace {

constexpr int64_t kPackedTile = int64_t{1} << 20;

Range BlocksAround(Range part) { return Range{part.begin / kBlock * kBlock, part.end}.Padded(); }

class Nf4Store : public FlatArray::Store {
 public:
  explicit Nf4Store(FlatArray packed) : packed_(std::move(packed)) {}

  int64_t tile() const override { return kPackedTile; }
  bool on_disk() const override { return packed_.on_disk(); }

  void Visit(Range part, Intent intent, FlatArray::User use) override {
    const Range whole = BlocksAround(part);
    const FlatArray packed = packed_.Narrow(Nf4Bytes(whole.begin), Nf4Bytes(whole.size()));
    const at::Tensor values = at::empty(whole.size(), at::kFloat);
    if (intent != Intent::kWrite || whole.size() != part.size()) {
      kernels::WidenNf4(packed.Read().cpu(), values);
    }
    use(Slice(values, whole, part));
    if (intent == Intent::kRead) return;
    const at::Tensor rounded = at::empty(packed.numel(), at::kByte);
    kernels::RoundToNf4(values, rounded);
    packed.CopyFrom(rounded);
  }

 private:
  FlatArray packed_;
};

class MomentStore : public FlatArray::Store {
 public:
  MomentStore(FlatArray codes, FlatArray tops, bool second)
      : codes_(std::move(codes)), tops_(std::move(tops)), second_(second) {}

  int64_t tile() const override { return kPackedTile; }
  bool on_disk() const override { return codes_.on_disk(); }

  void Visit(Range part, Intent intent, FlatArray::User use) override {
    const Range whole = BlocksAround(part);
    const FlatArray codes = codes_.Narrow(whole.begin, whole.size());
    const FlatArray tops = tops_.Narrow(whole.begin / kBlock, whole.size() / kBlock);
    const kernels::PackedMoments packed{codes.Read().cpu(), tops.Read().cpu()};
    const auto [first, second] = kernels::UnpackMoments(packed);
    const at::Tensor wide = Slice(second_ ? second : first, whole, part);
    const at::Tensor narrow = wide.to(at::kBFloat16);
    use(narrow);
    if (intent == Intent::kRead) return;
    wide.copy_(narrow);
    kernels::PackMoments(first, second, packed);
    codes.CopyFrom(packed.codes);
    tops.CopyFrom(packed.tops);
  }

 private:
  FlatArray codes_;
  FlatArray tops_;
  bool second_;
};

}  // namespace

FlatArray Nf4Array(const FlatArray& packed) {
  return {std::make_shared<Nf4Store>(packed), packed.numel() / Nf4Bytes(kBlock) * kBlock,
          at::kFloat};
}

FlatArray PackedMoment(const FlatArray& codes, const FlatArray& tops, bool second) {
  return {std::make_shared<MomentStore>(codes, tops, second), codes.numel(), at::kBFloat16};
}

}  // namespace zerod
