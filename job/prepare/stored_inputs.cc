#include "job/prepare/stored_inputs.h"

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "data/data_files.h"
#include "models/hf/folder_layout.h"
#include "storage/objects/cache.h"

namespace zerod {

absl::Status DownloadInputs(TrainOptions& options, Observer& observer, bool with_weights) {
  if (IsUrl(options.trace.value_or("")))
    return absl::InvalidArgumentError("--trace cannot be in an object store");
  if (options.registered) return absl::OkStatus();
  DownloadOptions how{.progress = std::bind_front(&Observer::Downloading, &observer)};
  const auto download = [&](std::string_view flag, std::string& path) {
    if (!IsUrl(path)) return absl::OkStatus();
    absl::Status status = CheckUrl(path);
    if (status.ok()) status = Download(DataBase(path), how);
    observer.Doing("");
    if (!status.ok())
      return absl::Status(status.code(), absl::StrCat(flag, ": ", status.message()));
    path = LocalPath(path);
    return status;
  };
  ZEROD_RETURN_IF_ERROR(download("--data", options.data));
  for (std::string& data : options.more_data) ZEROD_RETURN_IF_ERROR(download("--data", data));
  if (options.eval_data) ZEROD_RETURN_IF_ERROR(download("--eval-data", *options.eval_data));
  if (options.chat_template)
    ZEROD_RETURN_IF_ERROR(download("--chat-template", *options.chat_template));
  how.wanted = [&](const std::filesystem::path& name) {
    const bool is_weights = name.extension() == ".safetensors" && name != kAdapterWeightsFile;
    return IsOfModelFolder(name) && (!is_weights || (with_weights && !options.from_scratch));
  };
  ZEROD_RETURN_IF_ERROR(download("--adapter", options.adapter));
  return download("--model", options.model);
}

}  // namespace zerod
