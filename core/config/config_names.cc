#include "core/config/config_names.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/config/config_keys.h"
#include "core/config/config_values.h"
#include "core/edit_distance.h"

namespace zerod {
namespace {

using Kind = JsonLeaf::Kind;

constexpr std::string_view kZero = "zero_optimization.";

std::string_view LastName(std::string_view path) { return path.substr(path.rfind('.') + 1); }

std::pair<std::string, JsonLeaf> Rename(const std::string& path, const JsonLeaf& leaf) {
  if (path == "bfloat16" || IsUnder(path, "bfloat16")) {
    return {absl::StrCat("bf16", path.substr(std::string_view("bfloat16").size())), leaf};
  }
  if (path == "zero_optimization" && leaf.kind == Kind::kBool) {
    return {absl::StrCat(kZero, "stage"), JsonLeaf::Whole(leaf.is_true() ? 1 : 0)};
  }
  if (path == "optimizer.params.adamw_mode") return {"optimizer.params.adam_w_mode", leaf};
  if (!path.starts_with(kZero)) return {path, leaf};
  const std::string name = path.substr(kZero.size());
  const bool offloads =
      name == "cpu_offload" || name == "cpu_offload_param" || name == "cpu_offload_params";
  if (offloads && leaf.kind == Kind::kBool) {
    return {absl::StrCat(kZero, name == "cpu_offload" ? "offload_optimizer" : "offload_param",
                         ".device"),
            JsonLeaf::String(leaf.is_true() ? "cpu" : "none")};
  }
  const std::string prefixed = absl::StrCat(kZero, "stage3_", name);
  return {FindKey(prefixed) != nullptr ? prefixed : path, leaf};
}

}  // namespace

absl::StatusOr<FlatJson> RenameOldKeys(const FlatJson& values) {
  FlatJson renamed;
  for (const auto& [path, leaf] : values) {
    const auto [new_path, new_leaf] = Rename(path, leaf);
    const JsonLeaf* duplicate = new_path == path ? nullptr : FindLeaf(values, new_path);
    // An old switch for offload that is off asks for nothing.
    if (duplicate != nullptr && new_leaf.string == "none") continue;
    if (duplicate != nullptr && !duplicate->SameValue(new_leaf)) {
      return absl::InvalidArgumentError(absl::StrCat(DescribeValue(path, leaf), " contradicts ",
                                                     DescribeValue(new_path, *duplicate),
                                                     ": remove one"));
    }
    renamed.emplace(new_path, new_leaf);
  }
  return renamed;
}

std::optional<std::string> NearestKey(std::string_view path) {
  // DeepSpeed's first name for it, which it has long ignored.
  if (path == "train_step_batch_size") return std::string(kMicroBatchKey);
  constexpr size_t kCostOfMoving = 2;
  constexpr size_t kMaxTyposInSection = 2;
  const std::string_view name = LastName(path);
  const std::string_view parent = LastName(path.substr(0, path.rfind('.')));
  std::optional<std::string> nearest;
  std::pair<size_t, size_t> best = {kCostOfMoving + name.size() / 3 + 1, 0};
  for (const ConfigKey& key : ConfigKeys()) {
    std::string candidate(key.path);
    size_t cost = EditDistance(path, candidate, best.first);
    if (key.path != key.stem()) {
      candidate = absl::StrCat(key.stem(), ".", name);
      cost = EditDistance(parent, LastName(key.stem()), kMaxTyposInSection);
      if (parent == path || cost > kMaxTyposInSection) continue;
    } else if (name != "enabled") {  // Too many sections have one for it to be a clue.
      cost = std::min(cost, kCostOfMoving + EditDistance(name, LastName(key.path), best.first));
    }
    if (cost > best.first) continue;
    const std::pair rank = {cost, EditDistance(path, candidate, path.size() + candidate.size())};
    if (rank < best) {
      best = rank;
      nearest = std::move(candidate);
    }
  }
  return nearest;
}

}  // namespace zerod
