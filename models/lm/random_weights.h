// Initial values for what no file gives: a model from scratch, and new adapters.

#ifndef ZEROD_MODELS_LM_RANDOM_WEIGHTS_H_
#define ZEROD_MODELS_LM_RANDOM_WEIGHTS_H_

#include <cstdint>
#include <vector>

#include "models/spec/lora_layout.h"
#include "models/spec/model_spec.h"
#include "zerod/engine.h"

namespace zerod {

// Initial weights from scratch, distributed as in transformers. An element is a function of the
// seed, its parameter's name and its index, and a rank draws little more than it owns.
Initializer RandomWeights(const ModelSpec& spec, uint64_t seed);

// Those of `base`, and for the adapters what PEFT draws: A uniform, and B zero.
Initializer WithNewAdapters(Initializer base, const std::vector<LoraLayer>& layers, uint64_t seed);

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_RANDOM_WEIGHTS_H_
