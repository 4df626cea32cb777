#include "engine/zero/moments.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "engine/state/packed_arrays.h"

namespace zerod {
namespace {

bool IsPacked(const OptimizerConfig& config) {
  return config.kind == OptimizerConfig::Kind::kAdamW8bit;
}

}  // namespace

using kernels::UpdateRule;

UpdateRule::Kind KernelOf(const OptimizerConfig& config) {
  using enum OptimizerConfig::Kind;
  if (config.kind == kLion) return UpdateRule::Kind::kLion;
  if (config.kind == kAdagrad) return UpdateRule::Kind::kAdagrad;
  if (config.kind == kMuon) return UpdateRule::Kind::kMomentum;
  if (config.kind != kSgd) return UpdateRule::Kind::kAdam;
  return config.momentum != 0 ? UpdateRule::Kind::kMomentum : UpdateRule::Kind::kPlainSgd;
}

Moments::Moments(Resources& resources, const Bucket& bucket,
                 const std::vector<OptimizerConfig>& configs)
    : bucket_(bucket) {
  const auto cover = [](Moment& moment, Range part) {
    moment.held = {moment.held.empty() ? part.begin : moment.held.begin, part.end};
  };
  for (size_t i = 0; i < configs.size(); ++i) {
    const Parameter& parameter = *bucket.parameters()[i];
    configs_[&parameter] = configs[i];
    TORCH_CHECK(IsPacked(configs[i]) == IsPacked(configs[0]));
    if (UpdateRule::HasFirst(KernelOf(configs[i]))) cover(first_, OwnedBlocks(parameter));
    if (UpdateRule::HasSecond(KernelOf(configs[i]))) cover(second_, OwnedBlocks(parameter));
  }
  if (IsPacked(configs[0])) {
    codes_ = resources.AllocateState(first_.held.size(), at::kShort);
    tops_ = resources.optimizer_pool().Allocate(first_.held.size() / kBlock, at::kInt);
    first_.array = PackedMoment(codes_, tops_, /*second=*/false);
    second_.array = PackedMoment(codes_, tops_, /*second=*/true);
    return;
  }
  for (Moment* moment : {&first_, &second_}) {
    moment->array = resources.AllocateState(moment->held.size(), at::kFloat);
  }
  for (const auto& [parameter, config] : configs_) {
    if (config.initial_accumulator != 0) Reset(*parameter);
  }
}

bool Moments::Serve(const Parameter& parameter, const OptimizerConfig& config) const {
  const OptimizerConfig& first = configs_.at(&parameter);
  return KernelOf(config) == KernelOf(first) && IsPacked(config) == IsPacked(first);
}

std::map<std::string, FlatArray> Moments::Slots(const Parameter& parameter) const {
  const Range part = OwnedPart(parameter);
  const auto piece = [&](const Moment& moment) {
    return part.empty() ? moment.array.Narrow(0, 0) : moment.Of(part);
  };
  switch (KernelOf(configs_.at(&parameter))) {
    case UpdateRule::Kind::kAdam:
      return {{"exp_avg", piece(first_)}, {"exp_avg_sq", piece(second_)}};
    case UpdateRule::Kind::kMomentum:
      return {{"momentum_buffer", piece(first_)}};
    case UpdateRule::Kind::kLion:
      return {{"exp_avg", piece(first_)}};
    case UpdateRule::Kind::kAdagrad:
      return {{"sum", piece(second_)}};
    case UpdateRule::Kind::kPlainSgd:
      break;
  }
  return {};
}

void Moments::Reset(const Parameter& parameter) const {
  const double value = configs_.at(&parameter).initial_accumulator;
  Sweep sweep;
  for (const auto& [name, piece] : Slots(parameter)) {
    sweep.Add({{piece, Intent::kWrite}}, [value](Range, auto tiles) { tiles[0].fill_(value); });
  }
  sweep.Run();
}

void Moments::AddPass(Sweep& sweep, Range part, UpdateRule::Kind kind, const FlatArray& sum,
                      Intent to_sum, Intent to_master, Visitor visit) const {
  if (part.empty()) return;
  const bool packed = codes_.defined();
  const auto state = [&](bool wanted, const FlatArray& array, Range held) {
    return Sweep::Use{wanted ? Slice(array, held, part) : FlatArray(), Intent::kUpdate};
  };
  sweep.Add({{Slice(sum, bucket_.owned(), part), to_sum},
             {Slice(bucket_.values(), bucket_.owned(), part), to_master},
             state(!packed && UpdateRule::HasFirst(kind), first_.array, first_.held),
             state(!packed && UpdateRule::HasSecond(kind), second_.array, second_.held),
             state(packed, codes_, first_.held)},
            [=, this, visit = std::move(visit)](Range within, std::span<const at::Tensor> tiles) {
              const Range tile{part.begin + within.begin, part.begin + within.end};
              const at::Tensor tops =
                  packed ? tops_.narrow(0, (tile.begin - first_.held.begin) / kBlock,
                                        tile.size() / kBlock)
                         : tops_;
              visit(tile, {tiles[0], tiles[1], tiles[2], tiles[3], {}, {tiles[4], tops}});
            });
}

}  // namespace zerod
