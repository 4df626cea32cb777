// Which layers LoRA adapts, and the parameters that it adds.

#ifndef ZEROD_MODELS_SPEC_LORA_LAYOUT_H_
#define ZEROD_MODELS_SPEC_LORA_LAYOUT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/spec/model_spec.h"

namespace zerod {

struct LoraLayer {
  std::string name;  // Its weight is NAME.weight.
  ParameterSpec a;   // NAME.lora_A.weight, [rank, in].
  ParameterSpec b;   // NAME.lora_B.weight, [out, rank].
};

// None at rank 0. With no targets, the family's defaults.
absl::StatusOr<std::vector<LoraLayer>> ListLoraLayers(const ModelSpec& spec,
                                                      const LoraConfig& lora);
absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_LORA_LAYOUT_H_
