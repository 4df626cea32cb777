#include "models/hf/model_folder.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "models/hf/four_bit_weight.h"
#include "storage/files.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr char kHead[] = "lm_head.weight";
constexpr std::pair<const char*, Precision> kPrecisions[] = {
    {"F32", Precision::kFp32}, {"BF16", Precision::kBf16}, {"F16", Precision::kFp16}};

using Location = TensorInFile;

// By BareName(). Ordered, so that an error names the same tensor every time.
using Locations = std::map<std::string, Location>;

// A base model is saved without the prefix that the language model gives it.
std::string BareName(std::string_view name, const ModelSpec& spec) {
  return std::string(absl::StripPrefix(name, spec.family->body + "."));
}

// Constants that older versions of transformers saved among the weights.
bool IsBuffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

absl::StatusOr<Locations> LocateTensors(const fs::path& dir, const ModelSpec& spec) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightFiles(dir));
  Locations locations;
  for (const std::string& name : names) {
    if (!IsFile(dir / name)) {
      return absl::InvalidArgumentError(absl::StrCat((dir / name).string(), " is missing, but ",
                                                     kWeightsIndexFile,
                                                     " lists it. Download or copy it again"));
    }
    ZEROD_ASSIGN_OR_RETURN(File opened, File::Open(dir / name));
    const auto file = std::make_shared<const File>(std::move(opened));
    ZEROD_ASSIGN_OR_RETURN(const std::vector<StoredTensor> tensors, ReadSafetensorsHeader(*file));
    for (const StoredTensor& tensor : tensors) {
      if (IsBuffer(tensor.name)) continue;
      const auto [first, is_new] =
          locations.try_emplace(BareName(tensor.name, spec), Location{file, tensor});
      if (!is_new) {
        return absl::InvalidArgumentError(absl::StrCat(tensor.name, " is stored twice, in ",
                                                       first->second.file->path().string(),
                                                       " and in ", file->path().string()));
      }
    }
  }
  return locations;
}

absl::StatusOr<std::vector<float>> FirstValues(const Location& location) {
  std::vector<float> values(std::min<int64_t>(location.tensor.numel(), 4096));
  ZEROD_RETURN_IF_ERROR(ReadFloats(*location.file, location.tensor, 0, values));
  return values;
}

// A tied weight may be stored under either of its names, or both. Leaves only the embedding's.
absl::Status MergeTiedHead(const ModelSpec& spec, Locations& locations) {
  const auto head = locations.extract(kHead);
  if (head.empty()) return absl::OkStatus();
  const auto [embedding, only_head] =
      locations.try_emplace(spec.family->embedding + ".weight", head.mapped());
  if (only_head) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const std::vector<float> of_head, FirstValues(head.mapped()));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<float> of_embedding, FirstValues(embedding->second));
  if (AsBytes(std::span(of_head)) == AsBytes(std::span(of_embedding))) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      head.mapped().file->path().string(), ": ", kHead, " differs from the embedding, but ",
      kConfigFile, " ties them. Set tie_word_embeddings to false there"));
}

absl::Status CheckTensor(const Location& location, const ParameterSpec& parameter) {
  const StoredTensor& tensor = location.tensor;
  const std::string where = absl::StrCat(location.file->path().string(), ": ", tensor.name);
  if (!IsFloatDtype(tensor.dtype)) {
    return absl::InvalidArgumentError(absl::StrCat(
        where, " has type ", tensor.dtype,
        ". zerod trains F32, F16, BF16 and F64 weights, and those of bitsandbytes in 4 bits"));
  }
  if (tensor.shape != parameter.shape) {
    return absl::InvalidArgumentError(
        absl::StrCat(where, " has shape [", absl::StrJoin(tensor.shape, ", "), "], but ",
                     kConfigFile, " implies [", absl::StrJoin(parameter.shape, ", "), "]"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelSpec> ReadModelSpec(const fs::path& dir) {
  const fs::path file = dir / kConfigFile;
  if (!IsFile(file)) {
    ZEROD_RETURN_IF_ERROR(RefuseGguf(
        dir.native(), FileSystem::Real().List(dir).value_or(std::vector<std::string>())));
    return absl::InvalidArgumentError(
        absl::StrCat(dir.string(), " is not a Hugging Face model folder: it has no ", kConfigFile));
  }
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(file, text));
  absl::StatusOr<ModelSpec> spec = ParseModelSpec(text);
  if (spec.ok()) return spec;
  // The message begins with the name of the file.
  return absl::Status(spec.status().code(),
                      absl::StrCat(dir.string(), "/", spec.status().message()));
}

absl::StatusOr<std::optional<Precision>> ReadMainPrecision(const fs::path& dir) {
  ZEROD_ASSIGN_OR_RETURN(const Locations locations, LocateTensors(dir, ModelSpec()));
  std::map<std::string, int64_t> elements;
  for (const auto& [name, location] : locations) {
    if (IsFloatDtype(location.tensor.dtype))
      elements[location.tensor.dtype] += location.tensor.numel();
  }
  for (const auto& [dtype, precision] : kPrecisions) {
    const auto is_rarer = [most = elements[dtype]](const auto& other) {
      return other.second <= most;
    };
    if (std::ranges::all_of(elements, is_rarer)) return precision;
  }
  return std::nullopt;
}

struct ModelWeights::Index {
  absl::flat_hash_map<std::string, Location> parameters;
  absl::flat_hash_map<std::string, FourBitWeight> in_4_bits;  // Those have their original above.
};

absl::StatusOr<ModelWeights> ModelWeights::Open(const fs::path& dir, const ModelSpec& spec) {
  ZEROD_ASSIGN_OR_RETURN(Locations unclaimed, LocateTensors(dir, spec));
  if (spec.tied_head) ZEROD_RETURN_IF_ERROR(MergeTiedHead(spec, unclaimed));

  auto index = std::make_shared<Index>();
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    const std::string name = BareName(parameter.name, spec);
    ZEROD_ASSIGN_OR_RETURN(const std::optional<FourBitWeight> packed,
                           FourBitWeight::Take(name, unclaimed));
    if (packed) {
      unclaimed.at(name).tensor = packed->original();
      index->in_4_bits.emplace(parameter.name, *packed);
    }
    const auto stored = unclaimed.extract(name);
    if (stored.empty()) {
      return absl::InvalidArgumentError(absl::StrCat("the weights in ", dir.string(), " lack ",
                                                     parameter.name, ", which ", kConfigFile,
                                                     " calls for"));
    }
    ZEROD_RETURN_IF_ERROR(CheckTensor(stored.mapped(), parameter));
    index->parameters.emplace(parameter.name, std::move(stored.mapped()));
  }
  if (!unclaimed.empty()) {
    const Location& extra = unclaimed.begin()->second;
    return absl::InvalidArgumentError(absl::StrCat(
        extra.file->path().string(), " holds ", extra.tensor.name,
        unclaimed.size() > 1 ? absl::StrCat(" and ", unclaimed.size() - 1, " more") : "",
        ", for which the model in ", kConfigFile, " has no place"));
  }
  ModelWeights weights;
  weights.index_ = std::move(index);
  return weights;
}

std::optional<Precision> ModelWeights::precision() const {
  for (const auto& [dtype, precision] : kPrecisions) {
    const auto has_it = [type = dtype](const auto& entry) {
      return entry.second.tensor.dtype == type;
    };
    if (std::ranges::all_of(index_->parameters, has_it)) return precision;
  }
  return std::nullopt;
}

absl::Status ModelWeights::Read(std::string_view name, int64_t offset, std::span<float> out) const {
  if (const auto packed = index_->in_4_bits.find(name); packed != index_->in_4_bits.end()) {
    return packed->second.Read(offset, out);
  }
  const auto found = index_->parameters.find(name);
  if (found == index_->parameters.end()) {
    return absl::NotFoundError(absl::StrCat("the model has no parameter ", name));
  }
  return ReadFloats(*found->second.file, found->second.tensor, offset, out);
}

}  // namespace zerod
