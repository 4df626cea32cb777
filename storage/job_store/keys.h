// The job store's format 3: a RocksDB folder with these keys. A NUMBER has 19 digits, so the keys
// sort by it. A PLACE is such a number that falls as a job's sequence rises, so the newest comes
// first.
//
//   job/ID           a Job without its status and checkpoints
//   spec/ID          its JobSpec, if that has changed since. It replaces the Job's.
//   status/ID        its JobStatus
//   checkpoints/ID   its Checkpoints
//   step/ID/NUMBER   a StepRecord
//   event/ID/NUMBER  a JobEvent
//   eval/ID/NUMBER   the JobEvent of that step's evaluation, if it is not void
//   meet/ID/KEY      a value of the current generation's rendezvous
//
// Format 2 has only those, and format 1 besides has no requests and no cancelled jobs.
//
//   members/ID       a JobStatus with only `members` and `local_ranks`. They count if status/ID has
//                    none, so that a step need not write them.
//   open/ID          nothing, until the job is filed as ended
//   request/TEXT     the ID of the job with that request_id
//   ended/PLACE      the outline of a job that is filed so. The next three hold its owner.
//   by/FILTER PLACE  for each JobFilter that it matches
//   folder/PATH\nPLACE
//   time/NUMBER/PLACE  by the second of its end
//   sequence         the greatest that any job had when one was last removed
//   user/NAME        a User
//   backup           see BackupMark

#ifndef ZEROD_STORAGE_JOB_STORE_KEYS_H_
#define ZEROD_STORAGE_JOB_STORE_KEYS_H_

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "rocksdb/status.h"
#include "storage/job_store/job_store.h"

namespace zerod::job_keys {

inline constexpr std::string_view kJobPrefix = "job/";
inline constexpr std::string_view kOpenPrefix = "open/";
inline constexpr std::string_view kEndedPrefix = "ended/";
inline constexpr std::string_view kFolderPrefix = "folder/";
inline constexpr std::string_view kTimePrefix = "time/";
inline constexpr std::string_view kUserPrefix = "user/";
inline constexpr std::string_view kSequenceKey = "sequence";
inline constexpr std::string_view kBackupKey = "backup";
inline constexpr size_t kDigits = 19;
inline constexpr int64_t kLastPlace = std::numeric_limits<int64_t>::max();

inline std::string Numbered(std::string_view prefix, int64_t number) {
  return absl::StrCat(prefix, absl::Dec(number, absl::kZeroPad19));
}
inline std::string NewestFirst(std::string_view prefix, int64_t sequence) {
  return Numbered(prefix, kLastPlace - sequence);
}
// The first key after all that start with `prefix`.
inline std::string EndOf(std::string_view prefix) {
  std::string end(prefix);
  ++end.back();
  return end;
}

inline std::string JobKey(std::string_view id) { return absl::StrCat(kJobPrefix, id); }
inline std::string StatusKey(std::string_view id) { return absl::StrCat("status/", id); }
inline std::string MembersKey(std::string_view id) { return absl::StrCat("members/", id); }
inline std::string SpecKey(std::string_view id) { return absl::StrCat("spec/", id); }
inline std::string CheckpointsKey(std::string_view id) { return absl::StrCat("checkpoints/", id); }
inline std::string StepPrefix(std::string_view id) { return absl::StrCat("step/", id, "/"); }
inline std::string EventPrefix(std::string_view id) { return absl::StrCat("event/", id, "/"); }
inline std::string EvalPrefix(std::string_view id) { return absl::StrCat("eval/", id, "/"); }
inline std::string MeetPrefix(std::string_view id) { return absl::StrCat("meet/", id, "/"); }
inline std::string OpenKey(std::string_view id) { return absl::StrCat(kOpenPrefix, id); }
inline std::string RequestKey(std::string_view text) { return absl::StrCat("request/", text); }
inline std::string EndedKey(int64_t sequence) { return NewestFirst(kEndedPrefix, sequence); }
inline std::string TimePrefix(double time) {
  return Numbered(kTimePrefix, static_cast<int64_t>(time)) + "/";
}
// No name has a line break.
inline std::string ListPrefix(const JobFilter& filter) {
  if (filter.owner.empty() && filter.state == v1::JOB_STATE_UNSPECIFIED && filter.name.empty())
    return std::string(kEndedPrefix);
  return absl::StrCat("by/", filter.owner, "\n", static_cast<int>(filter.state), "\n", filter.name,
                      "\n");
}

inline absl::Status Damaged(std::string_view dir, std::string_view what) {
  return absl::DataLossError(absl::StrCat("the job store in ", dir, " is damaged: ", what));
}

inline absl::Status Check(const rocksdb::Status& status, std::string_view dir) {
  if (status.ok()) return absl::OkStatus();
  if (status.IsCorruption()) return Damaged(dir, status.ToString());
  return absl::InternalError(absl::StrCat("the job store in ", dir, ": ", status.ToString()));
}

}  // namespace zerod::job_keys

#endif  // ZEROD_STORAGE_JOB_STORE_KEYS_H_
