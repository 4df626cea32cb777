// Whose files an `--out` holds. Jobs follow one another in a folder, perhaps under different
// coordinators, so each that begins there leaves a random id, which is in its spec too.

#ifndef ZEROD_JOB_OUTPUT_RUN_ID_H_
#define ZEROD_JOB_OUTPUT_RUN_ID_H_

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace zerod {

inline constexpr char kRunIdFile[] = "state/run-id";

std::string NewRunId();
// Nothing if release 0.1 wrote the folder, or if its state/ is lost.
std::optional<std::string> ReadRunId(const std::filesystem::path& out_dir);
absl::Status WriteRunId(const std::filesystem::path& out_dir, std::string_view run_id);
// FailedPrecondition unless the folder has that id. An empty one stands for none.
absl::Status CheckRunId(const std::filesystem::path& out_dir, std::string_view run_id);

}  // namespace zerod

#endif  // ZEROD_JOB_OUTPUT_RUN_ID_H_
