#include "server/jobs/input_check.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/config/flat_json.h"
#include "core/config/relaxed_json.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "core/version.h"
#include "rpc/convert.h"
#include "server/jobs/limits.h"
#include "utf8_validity.h"

namespace zerod {
namespace {

template <typename... Words>
absl::Status Invalid(const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

absl::Status CheckSize(std::string_view field, size_t bytes, size_t limit) {
  if (bytes <= limit) return absl::OkStatus();
  return Invalid(field, " has ", bytes, " bytes, and the limit is ", limit);
}

bool HasControlCharacter(std::string_view text) {
  // U+0080 to U+009F, which terminals obey too.
  const auto is_c1 = [](unsigned char a, unsigned char b) { return a == 0xc2 && b < 0xa0; };
  return std::ranges::any_of(text, absl::ascii_iscntrl) ||
         std::ranges::adjacent_find(text, is_c1) != text.end();
}

absl::Status CheckPathText(std::string_view field, std::string_view path) {
  ZEROD_RETURN_IF_ERROR(CheckSize(field, path.size(), kMaxPathBytes));
  if (path.find('\0') == std::string_view::npos) return absl::OkStatus();
  return Invalid(field, " has a NUL byte");
}

absl::Status CheckDevice(const std::string& device) {
  if (device.empty() || device == "cpu" || device == "cuda") return absl::OkStatus();
  return Invalid("device must be cpu or cuda, or empty");
}

// The first two numbers of "0.1.0".
std::optional<std::pair<int, int>> ReleaseOf(std::string_view version) {
  const std::vector<std::string_view> parts = absl::StrSplit(version, '.');
  std::pair<int, int> release;
  const bool valid = parts.size() >= 2 && absl::SimpleAtoi(parts[0], &release.first) &&
                     absl::SimpleAtoi(parts[1], &release.second);
  return valid ? std::optional(release) : std::nullopt;
}

// A coordinator serves the workers of every earlier release. A later one may need calls and fields
// that it lacks.
absl::Status CheckWorkerVersion(std::string_view version) {
  ZEROD_RETURN_IF_ERROR(CheckName("the worker's version", version));
  const std::optional<std::pair<int, int>> release = ReleaseOf(version);
  if (version.empty() || (release && release <= ReleaseOf(kVersion))) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the worker is zerod ", version,
                                                    ", and the coordinator only ", kVersion,
                                                    ": upgrade the coordinator first"));
}

absl::Status CheckCheckpoints(const v1::Checkpoints& checkpoints, int64_t steps) {
  int64_t before = 0;
  for (const v1::Checkpoint& checkpoint : checkpoints.kept()) {
    const int64_t step = checkpoint.step_state().step();
    if (step <= before || step > steps || !IsAbsoluteOrUrl(checkpoint.path())) {
      return Invalid("checkpoints need absolute paths and rising steps within the job's: not '",
                     checkpoint.path(), "' at step ", step);
    }
    before = step;
  }
  return absl::OkStatus();
}

absl::Status CheckScript(const v1::Script& script, int min_workers, int max_workers) {
  if (script.args().empty()) return Invalid("the script has no args");
  size_t bytes = 0;
  for (const std::string& word : script.args()) {
    if (word.find('\0') != std::string::npos) return Invalid("the script's args have a NUL byte");
    bytes += word.size() + 1;
  }
  ZEROD_RETURN_IF_ERROR(CheckSize("the script's args", bytes, kMaxFlagBytes));
  if (min_workers != max_workers) return Invalid("a script runs on a fixed number of workers");
  return CheckAbsolutePath("the script's directory", script.directory());
}

absl::Status CheckInputs(const v1::JobRequest& request) {
  if (request.has_script()) {
    if (!(request.model() + request.data() + request.config_json() + request.from_checkpoint())
             .empty() ||
        !request.flags().empty()) {
      return Invalid("a script takes no model, data, config_json, flags or from_checkpoint");
    }
    const int workers = std::max(request.max_workers(), request.min_workers());
    return CheckScript(request.script(),
                       request.min_workers() > 0 ? request.min_workers() : workers, workers);
  }
  if (request.model().empty()) return Invalid("model is empty");
  ZEROD_RETURN_IF_ERROR(CheckPathText("model", request.model()));
  if (IsUrl(request.model())) ZEROD_RETURN_IF_ERROR(CheckUrl(request.model()));
  if (request.data().starts_with(kRegisteredPrefix)) return CheckName("data", request.data());
  if (request.data().empty() && request.model().starts_with(kRegisteredPrefix)) {
    return absl::OkStatus();
  }
  return CheckAbsolutePath("data", request.data());
}

}  // namespace

absl::Status CheckName(std::string_view field, std::string_view name) {
  ZEROD_RETURN_IF_ERROR(CheckSize(field, name.size(), kMaxNameBytes));
  if (utf8_range::IsStructurallyValid(name) && !HasControlCharacter(name)) return absl::OkStatus();
  return Invalid(field, " must be UTF-8 text with no control character");
}

absl::Status CheckAbsolutePath(std::string_view field, std::string_view path) {
  ZEROD_RETURN_IF_ERROR(CheckPathText(field, path));
  if (IsUrl(path)) return CheckUrl(path);
  if (path.starts_with('/')) return absl::OkStatus();
  return Invalid(field, " must be an absolute path, not '", path, "'");
}

absl::Status CheckResultPath(std::string_view path) {
  ZEROD_RETURN_IF_ERROR(CheckPathText("path", path));
  bool first = true;
  for (const std::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    if (part == "..") return Invalid("path must not have '..'");
    if (part == ".") continue;
    if (std::exchange(first, false) && part == "state") {
      return Invalid("path is in the folder 'state', which is not among a job's results");
    }
  }
  if (!path.starts_with('/')) return absl::OkStatus();
  return Invalid("path must be relative to the job's out_dir, not '", path, "'");
}

absl::Status CheckWorkerCounts(int min_workers, int max_workers) {
  if (max_workers < 1) return Invalid("workers must be at least 1, not ", max_workers);
  if (max_workers > kMaxWorkers) {
    return Invalid("workers must be at most ", kMaxWorkers, ", not ", max_workers);
  }
  if (min_workers >= 0 && min_workers <= max_workers) return absl::OkStatus();
  return Invalid("min_workers is ", min_workers, ", but the greatest number of workers is ",
                 max_workers);
}

absl::Status CheckFit(const v1::JobSpec& spec, const v1::JobStatus& status) {
  // A job that is not yet prepared has no spec to read, and is checked when it is.
  const std::optional<WorkerCounts> fitting = FromProto(spec).value_or(JobSpec()).fitting_workers;
  if (!fitting) return absl::OkStatus();
  const int max_workers = status.wanted_workers();
  const int min_workers = status.min_workers() > 0 ? status.min_workers() : max_workers;
  if (fitting->ContainsAll(min_workers, max_workers)) return absl::OkStatus();
  return Invalid("the job would not fit in memory on ",
                 min_workers < max_workers ? absl::StrCat("all of ", min_workers, " to ") : "",
                 max_workers, " worker(s): it fits on ", fitting->Describe(),
                 ". For other numbers, stop it and run it again with that --workers");
}

absl::Status CheckRequest(const v1::JobRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckInputs(request));
  ZEROD_RETURN_IF_ERROR(CheckAbsolutePath("out_dir", request.out_dir()));
  if (!request.from_checkpoint().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckAbsolutePath("from_checkpoint", request.from_checkpoint()));
  }
  ZEROD_RETURN_IF_ERROR(CheckDevice(request.device()));
  ZEROD_RETURN_IF_ERROR(CheckWorkerCounts(
      request.min_workers(),
      request.max_workers() != 0 ? request.max_workers() : std::max(request.min_workers(), 1)));
  size_t flag_bytes = 0;
  for (const std::string& flag : request.flags()) flag_bytes += flag.size() + 1;
  ZEROD_RETURN_IF_ERROR(CheckSize("flags", flag_bytes, kMaxFlagBytes));
  ZEROD_RETURN_IF_ERROR(CheckSize("the config", request.config_json().size(), kMaxConfigBytes));
  if (request.config_json().empty()) return absl::OkStatus();
  const absl::Status parsed = FlattenJson(StrictJson(request.config_json())).status();
  return parsed.ok() ? parsed : Invalid("the config ", parsed.message());
}

absl::Status CheckSpec(const v1::JobSpec& spec, const v1::Checkpoints& checkpoints) {
  ZEROD_ASSIGN_OR_RETURN(const JobSpec job, FromProto(spec));
  const bool script = spec.has_script();
  if (script) {
    ZEROD_RETURN_IF_ERROR(CheckScript(spec.script(), spec.min_workers(), spec.workers()));
    if (spec.steps() != 0) return Invalid("a script's steps must be 0");
  }
  for (const auto& [name, count] : {std::pair<std::string_view, int64_t>{
                                        "steps", script || job.only_evaluates ? 1 : spec.steps()},
                                    {"row_limit", spec.has_row_limit() ? spec.row_limit() : 1},
                                    {"threads", spec.threads()},
                                    {"keep_checkpoints", spec.keep_checkpoints()}}) {
    if (count < 1) return Invalid(name, " must be at least 1, not ", count);
  }
  ZEROD_RETURN_IF_ERROR(CheckWorkerCounts(spec.min_workers(), spec.workers()));
  if (spec.checkpoint_every() < 0 || !std::isfinite(spec.checkpoint_seconds()) ||
      spec.checkpoint_seconds() < 0 || spec.eval_every() < 0) {
    return Invalid("checkpoint_every, checkpoint_seconds and eval_every must be 0 or more");
  }
  if (job.replicate_every < kReplicateAuto || job.stall_seconds < 0) {
    return Invalid("replicate_every must be -1 or more, and stall_seconds 0 or more");
  }
  struct Path {
    std::string_view field;
    std::string_view path;
    bool required = false;
  };
  const bool built_in = !script && spec.registered_model().empty();
  for (const auto& [field, path, required] :
       {Path{"model_dir", spec.model_dir(), built_in},
        Path{"token_cache", spec.token_cache(), built_in && spec.registered_data().empty()},
        Path{"out_dir", spec.out_dir(), true}, Path{"eval_cache", spec.eval_cache()},
        Path{"trace_file", spec.trace_file()}}) {
    if (required || !path.empty()) ZEROD_RETURN_IF_ERROR(CheckAbsolutePath(field, path));
  }
  ZEROD_RETURN_IF_ERROR(CheckDevice(spec.device()));
  ZEROD_RETURN_IF_ERROR(CheckSize("the config", spec.config_json().size(), kMaxConfigBytes));
  return CheckCheckpoints(checkpoints, spec.steps());
}

absl::Status CheckWorker(const v1::WorkerId& id, const v1::WorkerInfo& info) {
  if (id.name().empty()) return Invalid("the worker has no name");
  ZEROD_RETURN_IF_ERROR(CheckName("the worker's name", id.name()));
  ZEROD_RETURN_IF_ERROR(CheckName("the worker's host", info.host()));
  for (const auto* roots : {&info.roots(), &info.read_roots()}) {
    for (const std::string& root : *roots) ZEROD_RETURN_IF_ERROR(CheckAbsolutePath("a root", root));
  }
  return CheckWorkerVersion(info.version());
}

}  // namespace zerod
