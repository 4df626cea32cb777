#include "models/hf/weights_digest.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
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

WeightReader CheckingDigest(const ModelSpec& spec, WeightReader read, std::string digest,
                            absl::Status mismatch) {
  struct Pass {
    std::map<std::string, int64_t> unread;  // Each parameter's size.
    Hasher hasher;
    uint64_t sum = 0;
  };
  const auto pass = std::make_shared<Pass>();
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    pass->unread[parameter.name] = parameter.numel();
  }
  return [pass, read = std::move(read), digest = std::move(digest), mismatch = std::move(mismatch)](
             const std::string& name, int64_t offset, std::span<float> out) -> absl::Status {
    ZEROD_RETURN_IF_ERROR(read(name, offset, out));
    pass->hasher.Add(AsBytes(out));
    if (offset + std::ssize(out) < pass->unread.at(name)) return absl::OkStatus();
    pass->sum += DigestTerm(name, std::exchange(pass->hasher, Hasher()));
    pass->unread.erase(name);
    return !pass->unread.empty() || absl::StrCat(pass->sum) == digest ? absl::OkStatus() : mismatch;
  };
}

}  // namespace zerod
