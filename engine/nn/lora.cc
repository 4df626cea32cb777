#include "zerod/lora.h"

#include <ATen/ATen.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <map>
#include <memory>

#include "core/lora_targets.h"
#include "engine/check.h"
#include "zerod/engine.h"

namespace zerod {
namespace {

void Adapt(LinearImpl& layer, const LoraOptions& options) {
  const auto add = [&](const char* name, int64_t in, int64_t out) {
    const auto factor = layer.register_module(
        name, std::make_shared<LinearImpl>(torch::nn::LinearOptions(in, out).bias(false)));
    factor->to(layer.weight.device(), layer.weight.scalar_type());
    factor->train(layer.is_training());
    return factor;
  };
  layer.adapter = {add("lora_A", layer.options.in_features(), options.rank),
                   add("lora_B", options.rank, layer.options.out_features()),
                   options.alpha / static_cast<double>(options.rank), options.dropout};
  const torch::NoGradGuard no_grad;
  layer.adapter->b->weight.zero_();
}

}  // namespace

std::vector<std::string> AddLora(torch::nn::Module& model, const LoraOptions& options) {
  ZEROD_REQUIRE(options.rank > 0, "LoRA's rank must be at least 1, not ", options.rank);
  ZEROD_REQUIRE(options.dropout >= 0 && options.dropout < 1,
                "LoRA's dropout must be from 0 to below 1, not ", options.dropout);
  ZEROD_REQUIRE(!options.target_modules.empty(), "LoRA needs at least one target module");
  std::vector<std::string> names;
  std::map<std::string, LinearImpl*> layers;  // Null for one of LibTorch's.
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    auto* layer = item.value()->as<LinearImpl>();
    if (layer == nullptr && item.value()->as<torch::nn::LinearImpl>() == nullptr) continue;
    ZEROD_REQUIRE(layer == nullptr || !layer->adapter, item.key(), " has an adapter already");
    layers[names.emplace_back(item.key())] = layer;
  }
  names = ValueOrThrow(MatchLoraTargets(names, options.target_modules));
  for (const std::string& name : names) {
    ZEROD_REQUIRE(layers[name] != nullptr, name,
                  " is a torch::nn::Linear, which cannot take an adapter. Make it a "
                  "zerod::Linear, or leave it out of target_modules");
  }
  for (const at::Tensor& parameter : model.parameters()) parameter.set_requires_grad(false);
  for (const std::string& name : names) {
    if (!layers[name]->adapter) Adapt(*layers[name], options);  // It may have two names.
  }
  return names;
}

at::Tensor MergedWeight(EngineBase& engine, const LinearImpl& layer) {
  at::Tensor weight = engine.GetParameter(layer.weight);
  if (!layer.adapter) return weight;
  const at::Tensor a = engine.GetParameter(layer.adapter->a->weight);
  const at::Tensor change = engine.GetParameter(layer.adapter->b->weight).mm(a);
  return weight.add_(layer.layout == WeightLayout::kOutIn ? change : change.t(),
                     layer.adapter->scale);
}

}  // namespace zerod
