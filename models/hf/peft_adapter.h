// Reads a PEFT adapter's folder, for a job that goes on from it.

#ifndef ZEROD_MODELS_HF_PEFT_ADAPTER_H_
#define ZEROD_MODELS_HF_PEFT_ADAPTER_H_

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/hf/export_model.h"
#include "models/spec/model_spec.h"

namespace zerod {

struct PeftAdapter {
  // Reads its config, and checks that it has weights. Errors are InvalidArgument.
  static absl::StatusOr<PeftAdapter> Open(const std::filesystem::path& dir);
  // Fills in the rest from its tensors. InvalidArgument if they are for another model.
  absl::Status Match(const ModelSpec& model);

  std::filesystem::path dir;
  std::string config;  // The text of its adapter_config.json.
  std::string base;    // As that names it. May be empty.
  std::string base_revision;
  bool is_prompt = false;  // It adds positions to the input, and cannot be merged.
  // Why only PEFT can train it, after "it". Empty if zerod's own LoRA can.
  std::string beyond_native;

  LoraConfig lora;  // If it is beyond that, only an estimate of its size.
  std::set<int32_t> trained_tokens;
  int64_t vocab = 0;
};

// The values that an adapter begins with. What the adapter in `dir` has comes from there, if `dir`
// is not empty. Other rows of trained tokens are those of their table, and all else is `base`'s.
absl::StatusOr<WeightReader> ReadStartOfAdapter(const ModelSpec& spec,
                                                const std::filesystem::path& dir,
                                                WeightReader base);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_PEFT_ADAPTER_H_
