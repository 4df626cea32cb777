#include "models/hf/weights_digest.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

uint64_t DigestTerm(const std::string& name, const Hasher& values) {
  return Checksum(absl::StrCat(name, " ", values.Hex()));
}

}  // namespace

absl::StatusOr<uint64_t> DigestWeights(const ModelSpec& spec, const WeightReader& read, int part,
                                       int parts) {
  constexpr int64_t kAtATime = 1 << 16;
  // By size, which makes the parts about equal.
  std::vector<ParameterSpec> parameters = ListParameters(spec);
  std::ranges::stable_sort(parameters, {}, &ParameterSpec::numel);
  uint64_t sum = 0;
  std::vector<float> values;
  for (size_t i = part; i < parameters.size(); i += parts) {
    const ParameterSpec& parameter = parameters[i];
    Hasher hasher;
    for (int64_t offset = 0; offset < parameter.numel(); offset += kAtATime) {
      values.resize(std::min(kAtATime, parameter.numel() - offset));
      ZEROD_RETURN_IF_ERROR(read(parameter.name, offset, values));
      hasher.Add(AsBytes(std::span(values)));
    }
    sum += DigestTerm(parameter.name, hasher);
  }
  return sum;
}

absl::StatusOr<uint64_t> DigestWeightFiles(const std::filesystem::path& dir, int part, int parts) {
  constexpr int64_t kBytesInATerm = int64_t{64} << 20;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightFiles(dir));
  uint64_t sum = 0;
  int64_t terms = 0;
  for (const std::string& name : names) {
    ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(dir / name));
    for (int64_t begin = 0; begin < file.size(); begin += kBytesInATerm) {
      if (terms++ % parts != part) continue;
      Hasher hasher;
      ZEROD_RETURN_IF_ERROR(file.ReadPieces(begin, std::min(begin + kBytesInATerm, file.size()),
                                            [&hasher](std::string_view piece) {
                                              hasher.Add(piece);
                                              return absl::OkStatus();
                                            }));
      sum += DigestTerm(absl::StrCat(name, " ", begin), hasher);
    }
  }
  return sum;
}

}  // namespace zerod
