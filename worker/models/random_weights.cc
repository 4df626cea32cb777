#include "worker/models/random_weights.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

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
    const Range wanted{offset, offset + out.numel()};
    const auto place = [&](Range part) { return out.narrow(0, part.begin - offset, part.size()); };
    const at::Tensor drawn = at::empty(kElementsPerSeed, at::kFloat);
    for (int64_t index = offset / kElementsPerSeed; index * kElementsPerSeed < wanted.end;
         ++index) {
      drawn.normal_(parameter.init_mean, parameter.init_std,
                    at::detail::createCPUGenerator(DeriveSeed(seed, name, {index})));
      const Range all{index * kElementsPerSeed, (index + 1) * kElementsPerSeed};
      const Range part = all.Within(wanted);
      place(part).copy_(drawn.narrow(0, part.begin - all.begin, part.size()));
    }
    place(ZeroedRange(spec, name).Within(wanted)).zero_();
  };
}

}  // namespace zerod
