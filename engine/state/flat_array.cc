#include "engine/state/flat_array.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace zerod {

FlatArray::FlatArray(at::Tensor memory) : memory_(std::move(memory)) {
  if (!memory_.defined()) return;
  range_ = {0, memory_.numel()};
  dtype_ = memory_.scalar_type();
}

const at::Tensor& FlatArray::memory() const {
  TORCH_CHECK(in_memory());
  return memory_;
}

FlatArray FlatArray::Narrow(int64_t offset, int64_t count) const {
  if (!store_) return memory_.defined() ? memory_.narrow(0, offset, count) : memory_;
  TORCH_CHECK(offset >= 0 && count >= 0 && offset + count <= numel());
  FlatArray part = *this;
  part.range_ = {range_.begin + offset, range_.begin + offset + count};
  return part;
}

at::Tensor FlatArray::Read() const {
  if (!store_) return memory_;
  const FlatArray copy = at::empty(numel(), dtype_);
  copy.CopyFrom(*this);
  return copy.memory_;
}

void FlatArray::CopyFrom(const FlatArray& source) const {
  Sweep()
      .Add({{*this, Intent::kWrite}, {source}},
           [](Range, std::span<const at::Tensor> tiles) { tiles[0].copy_(tiles[1]); })
      .Run();
}

void FlatArray::Prefetch() const {
  if (store_) store_->Prefetch(range_);
}

void FlatArray::Forget() const {
  if (store_) store_->Forget();
}

Sweep& Sweep::Add(std::vector<Use> uses, Visitor visit) {
  const int64_t numel = uses.at(0).array.numel();
  for (int64_t begin = 0, end = numel; begin < numel; begin = std::exchange(end, numel)) {
    for (const auto& [array, intent] : uses) {
      TORCH_CHECK(!array.defined() || array.numel() == numel);
      if (!array.store_) continue;
      const int64_t tile = array.store_->tile();
      end = std::min(end, begin + tile - (array.range_.begin + begin) % tile);
    }
    steps_.push_back({jobs_.size(), {begin, end}});
  }
  jobs_.push_back({std::move(uses), std::move(visit)});
  return *this;
}

Sweep& Sweep::Then(std::function<void()> action) {
  steps_.push_back({jobs_.size()});
  jobs_.push_back({{}, [action = std::move(action)](Range, auto) { action(); }});
  return *this;
}

void Sweep::Run() {
  constexpr size_t kAhead = 4;
  std::vector<at::Tensor> tiles;
  for (size_t i = 0, ahead = 0; i < steps_.size(); ++i) {
    for (; ahead < std::min(steps_.size(), i + kAhead); ++ahead) {
      const auto& [job, part] = steps_[ahead];
      for (const auto& [array, intent] : jobs_[job].uses) {
        if (array.store_ && intent != Intent::kWrite)
          array.Narrow(part.begin, part.size()).Prefetch();
      }
    }
    Visit(steps_[i], tiles);
  }
}

// Each call borrows one more tile.
void Sweep::Visit(const Step& step, std::vector<at::Tensor>& tiles) const {
  const Job& job = jobs_[step.job];
  if (tiles.size() == job.uses.size()) return job.visit(step.part, tiles);
  const auto use = [&](const at::Tensor& tile) {
    tiles.push_back(tile);
    Visit(step, tiles);
    tiles.pop_back();
  };
  const Use& next = job.uses[tiles.size()];
  const FlatArray part = next.array.Narrow(step.part.begin, step.part.size());
  part.store_ ? part.store_->Visit(part.range_, next.intent, use) : use(part.memory_);
}

}  // namespace zerod
