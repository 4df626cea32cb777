#include "models/lm/random_weights.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <map>
#include <string>
#include <utility>

#include "core/seed.h"
#include "core/shard_layout.h"

namespace zerod {
namespace {

constexpr int64_t kElementsPerSeed = 1 << 16;

// The elements of a parameter that begin as zeros: Llama's embedding of the padding token.
Range ZeroedRange(const ModelSpec& spec, const std::string& name) {
  if (!spec.pad_token || !name.ends_with("embed_tokens.weight")) return {};
  return {*spec.pad_token * spec.hidden, (*spec.pad_token + 1) * spec.hidden};
}

// Fills `out` with its part of the blocks that `fill` draws, each from a seed of its own.
template <typename Fill>
void Draw(uint64_t seed, const std::string& name, int64_t offset, const at::Tensor& out,
          const Fill& fill) {
  const Range wanted{offset, offset + out.numel()};
  const at::Tensor block = at::empty(kElementsPerSeed, at::kFloat);
  for (int64_t index = offset / kElementsPerSeed; index * kElementsPerSeed < wanted.end; ++index) {
    fill(block, at::make_generator<at::CPUGeneratorImpl>(DeriveSeed(seed, name, {index})));
    const Range all{index * kElementsPerSeed, (index + 1) * kElementsPerSeed};
    const Range part = all.Within(wanted);
    out.narrow(0, part.begin - offset, part.size())
        .copy_(block.narrow(0, part.begin - all.begin, part.size()));
  }
}

}  // namespace

Initializer RandomWeights(const ModelSpec& spec, uint64_t seed) {
  std::map<std::string, ParameterSpec> by_name;
  for (const ParameterSpec& parameter : ListParameters(spec)) by_name[parameter.name] = parameter;
  return [spec, seed, by_name = std::move(by_name)](const std::string& name, int64_t offset,
                                                    const at::Tensor& out) {
    const ParameterSpec& parameter = by_name.at(name);
    if (parameter.init_std == 0) {
      out.fill_(parameter.init_mean);
      return;
    }
    Draw(seed, name, offset, out, [&](const at::Tensor& block, const at::Generator& generator) {
      block.normal_(parameter.init_mean, parameter.init_std, generator);
    });
    const Range zeroed = ZeroedRange(spec, name).Within({offset, offset + out.numel()});
    out.narrow(0, zeroed.begin - offset, zeroed.size()).zero_();
  };
}

Initializer WithNewAdapters(Initializer base, const std::vector<LoraLayer>& layers, uint64_t seed) {
  std::map<std::string, double> bounds;
  for (const LoraLayer& layer : layers) {
    bounds[layer.a.name] = 1 / std::sqrt(layer.a.shape[1]);
    bounds[layer.b.name] = 0;
  }
  return [base = std::move(base), bounds = std::move(bounds), seed](
             const std::string& name, int64_t offset, const at::Tensor& out) {
    const auto bound = bounds.find(name);
    if (bound == bounds.end()) {
      base(name, offset, out);
    } else if (bound->second == 0) {
      out.zero_();
    } else {
      Draw(seed, name, offset, out, [&](const at::Tensor& block, const at::Generator& generator) {
        block.uniform_(-bound->second, bound->second, generator);
      });
    }
  };
}

}  // namespace zerod
