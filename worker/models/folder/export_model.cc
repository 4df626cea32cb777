#include "worker/models/folder/export_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "storage/safetensors.h"
#include "worker/models/folder/folder_layout.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPieceElements = int64_t{1} << 20;

struct DtypeNames {
  const char* safetensors;
  const char* torch;
};

DtypeNames NamesOf(Precision precision) {
  if (precision == Precision::kBf16) return {"BF16", "bfloat16"};
  if (precision == Precision::kFp16) return {"F16", "float16"};
  return {"F32", "float32"};
}

std::vector<StoredTensor> TensorsByName(const ModelSpec& spec, Precision precision) {
  std::vector<StoredTensor> tensors;
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    tensors.push_back({parameter.name, NamesOf(precision).safetensors, parameter.shape});
  }
  std::ranges::sort(tensors, {}, &StoredTensor::name);
  return tensors;
}

// Users compare hashes between releases, so what is hashed must not change: for each tensor its
// name, a zero byte and its little-endian fp32 values.
absl::StatusOr<std::string> StreamWeights(const std::vector<StoredTensor>& tensors,
                                          const WeightReader& read, File* copy) {
  Hasher hasher;
  std::vector<float> piece;
  for (const StoredTensor& tensor : tensors) {
    hasher.Add({tensor.name.c_str(), tensor.name.size() + 1});
    for (int64_t offset = 0; offset < tensor.numel(); offset += kPieceElements) {
      piece.resize(std::min(kPieceElements, tensor.numel() - offset));
      ZEROD_RETURN_IF_ERROR(read(tensor.name, offset, piece));
      hasher.Add(AsBytes(std::span(piece)));
      if (copy == nullptr) continue;
      const absl::Status written = AppendFloats(*copy, tensor, piece);
      if (absl::IsOutOfRange(written)) {
        return absl::OutOfRangeError(absl::StrCat(written.message(), ". Use --export-dtype fp32"));
      }
      ZEROD_RETURN_IF_ERROR(written);
    }
  }
  return hasher.Hex();
}

absl::Status WriteConfig(const ModelSpec& spec, const fs::path& source, Precision precision,
                         const fs::path& target) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadFile(source));
  auto config = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(source.string(), " is not a JSON object"));
  }
  config["dtype"] = NamesOf(precision).torch;
  config["torch_dtype"] = NamesOf(precision).torch;  // The key's name before transformers 4.56.
  // Inference servers choose their code by this key, and the source may have been a base model.
  config["architectures"] = nlohmann::json::array(
      {spec.family == ModelSpec::Family::kGpt2 ? "GPT2LMHeadModel" : "LlamaForCausalLM"});
  return WriteFileAtomically(target, config.dump(2) + "\n");
}

absl::Status CopyCompanions(const fs::path& source_dir, const fs::path& dir) {
  std::vector<fs::path> names(std::begin(kCompanionFiles), std::end(kCompanionFiles));
  if (IsDirectory(source_dir / kChatTemplatesDir)) {
    for (const fs::path& file : fs::directory_iterator(source_dir / kChatTemplatesDir)) {
      names.push_back(kChatTemplatesDir / file.filename());
    }
  }
  for (const fs::path& name : names) {
    if (!IsFile(source_dir / name)) continue;
    ZEROD_ASSIGN_OR_RETURN(const std::string content, ReadFile(source_dir / name));
    ZEROD_RETURN_IF_ERROR(WriteFileAtomically(dir / name, content));
  }
  return absl::OkStatus();
}

// Carries over what the user added to the folder that is being replaced, such as a model card.
absl::Status KeepOtherFiles(const fs::path& old_dir, const fs::path& new_dir) {
  if (!fs::exists(old_dir) || (fs::is_directory(old_dir) && fs::is_empty(old_dir))) {
    return absl::OkStatus();
  }
  absl::StatusOr<std::vector<std::string>> replaced = ListWeightFiles(old_dir);
  if (!replaced.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        old_dir.string(), " exists and is not a model folder. Move it, or choose another --out"));
  }
  replaced->insert(replaced->end(), std::begin(kCompanionFiles), std::end(kCompanionFiles));
  for (const std::string_view name : {kConfigFile, kWeightsIndexFile, kChatTemplatesDir}) {
    replaced->emplace_back(name);
  }
  for (const fs::path& entry : fs::directory_iterator(old_dir)) {
    if (std::ranges::count(*replaced, entry.filename().string()) > 0) continue;
    constexpr auto kTree = fs::copy_options::recursive | fs::copy_options::copy_symlinks;
    const fs::path kept = new_dir / entry.filename();
    std::error_code no_links;
    fs::copy(entry, kept, kTree | fs::copy_options::create_hard_links, no_links);
    if (no_links) {
      fs::remove_all(kept);
      fs::copy(entry, kept, kTree);
    }
  }
  return absl::OkStatus();
}

// Stages all of the folder but its weights.
absl::StatusOr<StagedPath> StageFolder(const ModelSpec& spec, const fs::path& source_dir,
                                       Precision precision, const fs::path& dir) try {
  const fs::path target = fs::weakly_canonical(dir);  // A link goes on pointing at the model.
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(target));
  ZEROD_RETURN_IF_ERROR(CreateDirectories(staged.path()));
  ZEROD_RETURN_IF_ERROR(KeepOtherFiles(target, staged.path()));
  ZEROD_RETURN_IF_ERROR(
      WriteConfig(spec, source_dir / kConfigFile, precision, staged.path() / kConfigFile));
  ZEROD_RETURN_IF_ERROR(CopyCompanions(source_dir, staged.path()));
  return staged;
} catch (const fs::filesystem_error& error) {
  return absl::ErrnoToStatus(error.code().value(), absl::StrCat("cannot export to ", dir.string(),
                                                                ", at ", error.path1().string()));
}

}  // namespace

absl::StatusOr<std::string> HashWeights(const ModelSpec& spec, const WeightReader& read) {
  return StreamWeights(TensorsByName(spec, Precision::kFp32), read, nullptr);
}

absl::StatusOr<std::string> ExportModel(const ModelSpec& spec, const WeightReader& read,
                                        const fs::path& source_dir, Precision precision,
                                        const fs::path& dir) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StageFolder(spec, source_dir, precision, dir));
  const std::vector<StoredTensor> tensors = TensorsByName(spec, precision);
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(staged.path() / kWeightsFile));
  ZEROD_RETURN_IF_ERROR(file.Append(EncodeSafetensorsHeader(tensors)));
  ZEROD_ASSIGN_OR_RETURN(std::string hash, StreamWeights(tensors, read, &file));
  ZEROD_RETURN_IF_ERROR(file.Sync());
  ZEROD_RETURN_IF_ERROR(staged.Publish());
  staged.RemoveAbandoned();
  return hash;
}

}  // namespace zerod
