#include "models/hf/export_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

using SourceFiles = std::map<std::string, std::string>;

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

std::vector<StoredTensor> TensorsByName(std::span<const ParameterSpec> parameters,
                                        Precision precision) {
  std::vector<StoredTensor> tensors;
  for (const ParameterSpec& parameter : parameters) {
    tensors.push_back({parameter.name, NamesOf(precision).safetensors, parameter.shape});
  }
  std::ranges::sort(tensors, {}, &StoredTensor::name);
  return tensors;
}

// Users compare hashes between releases, so what is hashed must not change: for each tensor its
// name, a zero byte and its little-endian fp32 values.
absl::Status StreamWeights(std::span<const StoredTensor> tensors, const WeightReader& read,
                           Hasher& hasher, File* copy) {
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
  return absl::OkStatus();
}

absl::Status WriteFile(std::span<const StoredTensor> tensors, const WeightReader& read,
                       Hasher& hasher, const fs::path& path) {
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(path));
  ZEROD_RETURN_IF_ERROR(file.Append(EncodeSafetensorsHeader(tensors)));
  ZEROD_RETURN_IF_ERROR(StreamWeights(tensors, read, hasher, &file));
  return file.Sync();
}

// Writes one file, or several and their index, and returns the hash.
absl::StatusOr<std::string> WriteWeights(std::span<const StoredTensor> tensors,
                                         const WeightReader& read, int64_t max_file_bytes,
                                         const fs::path& dir) {
  std::vector<std::vector<StoredTensor>> groups;
  int64_t total_bytes = 0;
  int64_t group_bytes = 0;
  for (const StoredTensor& tensor : tensors) {
    const int64_t bytes = tensor.numel() * ElementBytes(tensor.dtype);
    if (groups.empty() || group_bytes + bytes > max_file_bytes) {
      groups.emplace_back();
      group_bytes = 0;
    }
    groups.back().push_back(tensor);
    group_bytes += bytes;
    total_bytes += bytes;
  }

  Hasher hasher;
  nlohmann::json index;
  index["metadata"]["total_size"] = total_bytes;
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::string name = groups.size() == 1 ? std::string(kWeightsFile)
                                                : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                  i + 1, groups.size());
    for (const StoredTensor& tensor : groups[i]) index["weight_map"][tensor.name] = name;
    ZEROD_RETURN_IF_ERROR(WriteFile(groups[i], read, hasher, dir / name));
  }
  if (groups.size() > 1) {
    ZEROD_RETURN_IF_ERROR(WriteNewFile(dir / kWeightsIndexFile, index.dump(2) + "\n"));
  }
  return hasher.Hex();
}

absl::Status WriteConfig(const ModelSpec& spec, const SourceFiles& files, Precision precision,
                         const fs::path& dir) {
  const auto source = files.find(std::string(kConfigFile));
  auto config = nlohmann::json::parse(source == files.end() ? "" : source->second, nullptr,
                                      /*allow_exceptions=*/false, /*ignore_comments=*/true);
  if (!config.is_object()) {
    return absl::InvalidArgumentError(absl::StrCat("cannot export: the model's ", kConfigFile,
                                                   " is missing, or is not a JSON object"));
  }
  config["dtype"] = NamesOf(precision).torch;
  config["torch_dtype"] = NamesOf(precision).torch;  // The key's name before transformers 4.56.
  config.erase("quantization_config");
  config["vocab_size"] = spec.vocab;
  // Inference servers choose their code by this key, and the source may have been a base model.
  config["architectures"] = nlohmann::json::array({spec.architecture});
  return WriteNewFile(dir / kConfigFile, config.dump(2) + "\n");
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

absl::StatusOr<std::string> Complete(StagedPath& staged, std::span<const StoredTensor> tensors,
                                     const WeightReader& read, int64_t max_file_bytes) {
  ZEROD_ASSIGN_OR_RETURN(std::string hash,
                         WriteWeights(tensors, read, max_file_bytes, staged.path()));
  ZEROD_RETURN_IF_ERROR(staged.Publish());
  staged.RemoveAbandoned();
  return hash;
}

}  // namespace

absl::StatusOr<StagedPath> StageModelFolder(const fs::path& dir) try {
  const fs::path target = fs::weakly_canonical(dir);  // A link goes on pointing at the model.
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(target));
  ZEROD_RETURN_IF_ERROR(CreateDirectories(staged.path()));
  ZEROD_RETURN_IF_ERROR(KeepOtherFiles(target, staged.path()));
  return staged;
} catch (const fs::filesystem_error& error) {
  return absl::ErrnoToStatus(error.code().value(), absl::StrCat("cannot export to ", dir.string(),
                                                                ", at ", error.path1().string()));
}

absl::StatusOr<std::string> HashWeights(const ModelSpec& spec, const WeightReader& read) {
  return HashTensors(ListParameters(spec), read);
}

absl::StatusOr<std::string> HashTensors(std::span<const ParameterSpec> tensors,
                                        const WeightReader& read) {
  Hasher hasher;
  ZEROD_RETURN_IF_ERROR(
      StreamWeights(TensorsByName(tensors, Precision::kFp32), read, hasher, nullptr));
  return hasher.Hex();
}

absl::StatusOr<std::string> ExportModel(const ModelSpec& spec, const WeightReader& read,
                                        const fs::path& source_dir, Precision precision,
                                        const fs::path& dir, int64_t max_file_bytes) {
  ZEROD_ASSIGN_OR_RETURN(const SourceFiles files, ReadModelFiles(source_dir));
  return ExportModel(spec, read, files, precision, dir, max_file_bytes);
}

absl::StatusOr<std::string> ExportModel(const ModelSpec& spec, const WeightReader& read,
                                        const SourceFiles& source_files, Precision precision,
                                        const fs::path& dir, int64_t max_file_bytes) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StageModelFolder(dir));
  ZEROD_RETURN_IF_ERROR(WriteConfig(spec, source_files, precision, staged.path()));
  ZEROD_RETURN_IF_ERROR(WriteModelFiles(WithoutConfig(source_files), staged.path()));
  // If another export has removed this folder as abandoned, those writes have made it anew.
  if (!IsFile(staged.path() / kConfigFile)) {
    return absl::AbortedError(
        absl::StrCat("cannot export to ", dir.string(), ": another export finished there first"));
  }
  return Complete(staged, TensorsByName(ListParameters(spec), precision), read, max_file_bytes);
}

absl::StatusOr<std::string> ExportTensors(std::span<const ParameterSpec> tensors,
                                          const WeightReader& read, Precision precision,
                                          const fs::path& dir) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StageModelFolder(dir));
  return Complete(staged, TensorsByName(tensors, precision), read, kDefaultMaxFileBytes);
}

absl::StatusOr<std::string> ExportTensorFile(std::span<const ParameterSpec> tensors,
                                             const WeightReader& read, const fs::path& path) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(path));
  Hasher hasher;
  ZEROD_RETURN_IF_ERROR(
      WriteFile(TensorsByName(tensors, Precision::kFp32), read, hasher, staged.path()));
  ZEROD_RETURN_IF_ERROR(staged.Publish());
  staged.RemoveAbandoned();
  return hasher.Hex();
}

}  // namespace zerod
