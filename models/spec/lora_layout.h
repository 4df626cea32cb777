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
// The model's own parameters that `modules_to_save` names. A tied table goes by either name.
absl::StatusOr<std::vector<ParameterSpec>> ListSavedParameters(const ModelSpec& spec,
                                                               const LoraConfig& lora);

// After the name of one of TokenTables(), as in PEFT. It has the rows of the trained tokens, in the
// order of their ids, and they replace the table's.
inline constexpr char kTokenRows[] = ".token_adapter.trainable_tokens_delta";

// All that LoRA trains: the layers' factors, the saved parameters, and the other tables' token
// rows.
absl::StatusOr<std::vector<ParameterSpec>> ListAdapterParameters(const ModelSpec& spec,
                                                                 const LoraConfig& lora);
absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_LORA_LAYOUT_H_
