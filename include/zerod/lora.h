// Low-rank adapters (LoRA) for the linear layers of a module.

#ifndef ZEROD_LORA_H_
#define ZEROD_LORA_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <string>
#include <vector>

#include "zerod/linear.h"

namespace zerod {

class EngineBase;

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 8;    // An adapter's output is multiplied by alpha / rank.
  double dropout = 0;  // On an adapter's input.
  // As in PEFT: a layer's name or its last components, "all-linear", or a regular expression for
  // the whole name. Each must match.
  std::vector<std::string> target_modules = {"all-linear"};
};

// Freezes all of `model`, and adds to each targeted zerod::Linear or Fp8Linear the trained
// parameters `lora_A.weight` and `lora_B.weight`. B begins at zero, so the model computes what it
// did. Returns the layers' names. Call it before creating the engine, which then holds a frozen
// weight once, in its own precision.
std::vector<std::string> AddLora(torch::nn::Module& model, const LoraOptions& options);

// Collective. The weight, unsharded and in fp32, with which `layer` would need no adapter.
at::Tensor MergedWeight(EngineBase& engine, const LinearImpl& layer);

}  // namespace zerod

#endif  // ZEROD_LORA_H_
