#include "job/output/run_id.h"

#include <cstdint>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "core/url.h"
#include "storage/files.h"

namespace zerod {

std::string NewRunId() { return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(absl::BitGen()))); }

std::optional<std::string> ReadRunId(const std::filesystem::path& out_dir) {
  absl::StatusOr<std::string> id = ReadFile(out_dir / kRunIdFile, /*max_bytes=*/100);
  if (!id.ok()) return std::nullopt;
  return *std::move(id);
}

absl::Status WriteRunId(const std::filesystem::path& out_dir, std::string_view run_id) {
  return WriteFileAtomically(out_dir / kRunIdFile, run_id);
}

absl::Status CheckRunId(const std::filesystem::path& out_dir, std::string_view run_id) {
  const absl::StatusOr<std::string> found = ReadFile(out_dir / kRunIdFile, /*max_bytes=*/100);
  if (IsUrl(out_dir.native()) && !found.ok() && !absl::IsNotFound(found.status()))
    return found.status();
  if (found.value_or("") == run_id) return absl::OkStatus();
  return absl::FailedPreconditionError(
      found.ok()
          ? absl::StrCat("a later job has taken over ", out_dir.native(),
                         ", and its files are now that job's. If it continued a finished job, it "
                         "moved the earlier result to model.old")
          : absl::StrCat(out_dir.native(), " has lost ", kRunIdFile,
                         ", so its files may be another job's. Submit the job again"));
}

}  // namespace zerod
