// Which layers LoRA adapts, and the parameters that it adds.

#ifndef ZEROD_CORE_MODEL_LORA_LAYOUT_H_
#define ZEROD_CORE_MODEL_LORA_LAYOUT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "core/model/model_spec.h"

namespace zerod {

// Those of the linear `layers` that `targets` name, in order. As in PEFT, a target is a layer's
// name or its last components, "all-linear", or a regular expression for the whole name. A target
// that matches nothing is InvalidArgument.
absl::StatusOr<std::vector<std::string>> MatchLoraTargets(const std::vector<std::string>& layers,
                                                          const std::vector<std::string>& targets);

struct LoraLayer {
  std::string name;  // Its weight is NAME.weight.
  ParameterSpec a;   // NAME.lora_A.weight, [rank, in].
  ParameterSpec b;   // NAME.lora_B.weight, [out, rank].
};

// None at rank 0. With no targets, PEFT's defaults: c_attn in GPT-2, and otherwise q_proj and
// v_proj.
absl::StatusOr<std::vector<LoraLayer>> ListLoraLayers(const ModelSpec& spec,
                                                      const LoraConfig& lora);
absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora);

}  // namespace zerod

#endif  // ZEROD_CORE_MODEL_LORA_LAYOUT_H_
