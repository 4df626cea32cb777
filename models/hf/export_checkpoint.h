// From a checkpoint to a model folder: what `zerod export` does.

#ifndef ZEROD_MODELS_HF_EXPORT_CHECKPOINT_H_
#define ZEROD_MODELS_HF_EXPORT_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/hf/export_model.h"

namespace zerod {

struct ExportOptions {
  // A checkpoint; or a folder of them, or a run's --out, for the latest whose weights are good.
  std::filesystem::path source;
  std::filesystem::path out;
  Precision precision = Precision::kFp32;
  int64_t max_file_bytes = kDefaultMaxFileBytes;
  bool trust_remote_code = false;
  // Hears of each checkpoint that is passed over, and of a missing tokenizer or base model.
  std::function<void(std::string_view)> warn = [](std::string_view) {};
  // Asked every few MiB. True ends the export with Cancelled.
  std::function<bool()> cancelled = [] { return false; };
  // Asked before the folder of a LoRA job's base model is read.
  std::function<bool(const std::filesystem::path&)> may_read = [](const auto&) { return true; };
};

struct ExportedCheckpoint {
  std::filesystem::path checkpoint;
  int64_t step = 0;
  std::string weights_hash;
  std::filesystem::path adapter;  // Empty without LoRA.
};

// Writes a Hugging Face folder, as ExportModel() does. It reads no optimizer state, and holds a few
// MiB of weights at a time. With LoRA that is the merged model, and has the adapter in adapter/.
absl::StatusOr<ExportedCheckpoint> ExportCheckpoint(const ExportOptions& options);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_EXPORT_CHECKPOINT_H_
