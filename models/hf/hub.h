// From --model to a folder on this machine.

#ifndef ZEROD_MODELS_HF_HUB_H_
#define ZEROD_MODELS_HF_HUB_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace zerod {

// Called often during a download. `total` is 0 while unknown. Returning false cancels.
using DownloadProgress = std::function<bool(std::string_view file, int64_t done, int64_t total)>;

// Spends the time before a request is repeated. Returning false gives up instead.
using RetryWait = std::function<bool(std::string_view why, absl::Duration length)>;

struct HubOptions {
  std::optional<std::string> revision;  // A branch, a tag or a commit. By default "main".
  RetryWait wait;                       // By default it sleeps.
  std::filesystem::path cache;          // By default huggingface_hub's.
};

// Whether it is spelt like one: NAME or OWNER/NAME.
bool IsHubId(std::string_view id);

// Returns the absolute folder for `--model`: the folder itself, or a hub model's snapshot in
// huggingface_hub's cache, after downloading what is missing. A wrong name is InvalidArgument.
// Without `with_weights` it may be a PEFT adapter too, whose own weights always come along.
absl::StatusOr<std::filesystem::path> LocateModel(std::string_view dir_or_hub_id, bool with_weights,
                                                  const DownloadProgress& progress,
                                                  const HubOptions& options = {});

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_HUB_H_
