// What the coordinator, its page and the command line all read from a job's status in the same way.

#ifndef ZEROD_RPC_JOB_STATUS_H_
#define ZEROD_RPC_JOB_STATUS_H_

#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/number_text.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

inline bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

// Whether a rank of it has ever started.
inline bool HasRun(const v1::JobStatus& status) {
  return status.start_time() > 0 || status.members_size() > 0;
}

inline const std::string& OutDirOf(const v1::Job& job) {
  return job.has_spec() ? job.spec().out_dir() : job.request().out_dir();
}

// "2 workers", "1 to 4 workers".
inline std::string WorkerRange(const v1::JobStatus& status) {
  const bool elastic = status.min_workers() > 0 && status.min_workers() < status.wanted_workers();
  return (elastic ? absl::StrCat(status.min_workers(), " to ") : "") +
         Counted(status.wanted_workers(), "worker");
}

// Continues a sentence about a job.
inline std::string Ownership(std::string_view owner) {
  return absl::StrCat("belongs to ", owner.empty() ? "the administrators" : owner);
}

// A value of a later release has no `name`.
inline std::string EnumWord(std::string_view name, std::string_view prefix) {
  return name.empty() ? "unknown" : absl::AsciiStrToLower(absl::StripPrefix(name, prefix));
}

// "running".
inline std::string StateWord(v1::JobState state) {
  return EnumWord(v1::JobState_Name(state), "JOB_STATE_");
}

// "operator".
inline std::string RoleWord(v1::UserRole role) {
  return EnumWord(v1::UserRole_Name(role), "USER_ROLE_");
}

// "went_back".
inline std::string KindWord(v1::JobEventKind kind) {
  return EnumWord(v1::JobEventKind_Name(kind), "JOB_EVENT_KIND_");
}

}  // namespace zerod

#endif  // ZEROD_RPC_JOB_STATUS_H_
