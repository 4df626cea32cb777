#include <algorithm>
#include <limits>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rocksdb/db.h"
#include "storage/job_store/job_store.h"
#include "storage/job_store/keys.h"

namespace zerod {
namespace {

using namespace job_keys;  // NOLINT(google-build-using-namespace)

constexpr size_t kAll = std::numeric_limits<size_t>::max();

// Empty if there is none.
absl::StatusOr<std::string> Find(rocksdb::DB& db, std::string_view key) {
  std::string bytes;
  const rocksdb::Status status = db.Get(rocksdb::ReadOptions(), key, &bytes);
  if (!status.IsNotFound()) ZEROD_RETURN_IF_ERROR(Check(status, db.GetName()));
  return bytes;
}

absl::Status Parse(const rocksdb::DB& db, std::string_view key, std::string_view bytes,
                   google::protobuf::MessageLite& message) {
  return message.ParseFromString(bytes) ? absl::OkStatus()
                                        : Damaged(db.GetName(), absl::StrCat("cannot read ", key));
}

absl::Status Get(rocksdb::DB& db, const std::string& key, google::protobuf::MessageLite& message) {
  std::string bytes;
  ZEROD_RETURN_IF_ERROR(Check(db.Get(rocksdb::ReadOptions(), key, &bytes), db.GetName()));
  return Parse(db, key, bytes, message);
}

// Up to `limit` keys from `first` on, and before `end`. Without that bound, the step past the last
// key would walk over all that was deleted beyond it.
absl::Status Visit(
    rocksdb::DB& db, std::string_view first, std::string_view end, size_t limit,
    absl::FunctionRef<absl::Status(std::string_view key, std::string_view value)> take) {
  const rocksdb::Slice bound = end;
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;
  const std::unique_ptr<rocksdb::Iterator> it(db.NewIterator(options));
  for (it->Seek(first); limit-- > 0 && it->Valid(); it->Next())
    ZEROD_RETURN_IF_ERROR(take(it->key().ToStringView(), it->value().ToStringView()));
  return Check(it->status(), db.GetName());
}

template <typename Message>
absl::StatusOr<std::vector<Message>> Scan(rocksdb::DB& db, std::string_view prefix,
                                          std::string_view first, size_t limit) {
  std::vector<Message> messages;
  ZEROD_RETURN_IF_ERROR(Visit(db, first, EndOf(prefix), limit, [&](auto key, auto value) {
    return Parse(db, key, value, messages.emplace_back());
  }));
  return messages;
}

// Of a key that ends with a place.
int64_t SequenceOf(std::string_view key) {
  int64_t place = 0;
  const bool has_place =
      absl::SimpleAtoi(key.substr(key.size() - std::min(kDigits, key.size())), &place);
  return has_place && place >= 0 ? kLastPlace - place : 0;
}

// The jobs whose ids follow `prefix` in a key.
absl::StatusOr<std::vector<v1::Job>> JobsAt(const JobStore& store, rocksdb::DB& db,
                                            std::string_view prefix) {
  std::vector<v1::Job> jobs;
  ZEROD_RETURN_IF_ERROR(Visit(db, prefix, EndOf(prefix), kAll, [&](auto key, auto) -> absl::Status {
    absl::StatusOr<v1::Job> job = store.ReadJob(key.substr(prefix.size()));
    if (absl::IsNotFound(job.status())) return Damaged(db.GetName(), job.status().message());
    ZEROD_ASSIGN_OR_RETURN(jobs.emplace_back(), std::move(job));
    return absl::OkStatus();
  }));
  std::ranges::sort(jobs, {}, &v1::Job::sequence);
  return jobs;
}

}  // namespace

absl::StatusOr<std::vector<v1::Job>> JobStore::ReadJobs() const {
  return JobsAt(*this, *db_, kJobPrefix);
}

absl::StatusOr<std::vector<v1::Job>> JobStore::ReadOpenJobs() const {
  return JobsAt(*this, *db_, kOpenPrefix);
}

absl::StatusOr<v1::Job> JobStore::ReadJob(std::string_view job_id) const {
  v1::Job job;
  ZEROD_ASSIGN_OR_RETURN(const std::string fixed, Find(*db_, JobKey(job_id)));
  if (fixed.empty()) return absl::NotFoundError(absl::StrCat("there is no job '", job_id, "'"));
  ZEROD_RETURN_IF_ERROR(Parse(*db_, JobKey(job_id), fixed, job));
  ZEROD_RETURN_IF_ERROR(Get(*db_, StatusKey(job_id), *job.mutable_status()));
  ZEROD_ASSIGN_OR_RETURN(const std::string members, Find(*db_, MembersKey(job_id)));
  if (job.status().members().empty() && !job.mutable_status()->MergeFromString(members))
    return Damaged(db_->GetName(), "cannot read " + MembersKey(job_id));
  ZEROD_RETURN_IF_ERROR(Get(*db_, CheckpointsKey(job_id), *job.mutable_checkpoints()));
  ZEROD_ASSIGN_OR_RETURN(const std::string spec, Find(*db_, SpecKey(job_id)));
  if (!spec.empty()) ZEROD_RETURN_IF_ERROR(Parse(*db_, SpecKey(job_id), spec, *job.mutable_spec()));
  return job;
}

absl::StatusOr<std::vector<v1::StepRecord>> JobStore::ReadSteps(std::string_view job_id,
                                                                int64_t after_step,
                                                                size_t limit) const {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::StepRecord> steps,
                         Scan<v1::StepRecord>(*db_, StepPrefix(job_id),
                                              Numbered(StepPrefix(job_id), after_step + 1), limit));
  if (steps.empty()) return steps;
  const int64_t first = steps[0].decision().next().step();
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::JobEvent> evaluations,
                         Scan<v1::JobEvent>(*db_, EvalPrefix(job_id),
                                            Numbered(EvalPrefix(job_id), first), steps.size()));
  for (const v1::JobEvent& evaluation : evaluations) {
    const int64_t index = evaluation.step() - first;
    if (index >= 0 && index < std::ssize(steps)) steps[index].set_eval_loss(evaluation.value());
  }
  return steps;
}

absl::StatusOr<std::vector<v1::JobEvent>> JobStore::ReadEvents(std::string_view job_id,
                                                               int64_t after_event,
                                                               size_t limit) const {
  return Scan<v1::JobEvent>(*db_, EventPrefix(job_id),
                            Numbered(EventPrefix(job_id), after_event + 1), limit);
}

absl::StatusOr<std::map<std::string, std::string>> JobStore::ReadRendezvous(
    std::string_view job_id) const {
  const std::string prefix = MeetPrefix(job_id);
  std::map<std::string, std::string> values;
  ZEROD_RETURN_IF_ERROR(Visit(*db_, prefix, EndOf(prefix), kAll, [&](auto key, auto value) {
    values.emplace(key.substr(prefix.size()), value);
    return absl::OkStatus();
  }));
  return values;
}

absl::StatusOr<int64_t> JobStore::ReadLastSequence() const {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, Find(*db_, kSequenceKey));
  int64_t last = 0;
  if (!text.empty() && !absl::SimpleAtoi(text, &last))
    return Damaged(db_->GetName(), "cannot read sequence");
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> newest, ListEnded({}, kLastPlace, 1));
  return newest.empty() ? last : std::max(last, newest[0].sequence());
}

absl::StatusOr<std::string> JobStore::FindRequest(std::string_view request_id) const {
  return Find(*db_, RequestKey(request_id));
}

absl::StatusOr<std::vector<v1::Job>> JobStore::ListEnded(const JobFilter& filter, int64_t newest,
                                                         size_t limit) const {
  const std::string prefix = ListPrefix(filter);
  std::vector<v1::Job> jobs;
  const auto take = [&](std::string_view key, std::string_view value) -> absl::Status {
    if (prefix == kEndedPrefix) return Parse(*db_, key, value, jobs.emplace_back());
    // It may have been removed since the scan began.
    ZEROD_ASSIGN_OR_RETURN(const std::string bytes, Find(*db_, EndedKey(SequenceOf(key))));
    return bytes.empty() ? absl::OkStatus() : Parse(*db_, key, bytes, jobs.emplace_back());
  };
  ZEROD_RETURN_IF_ERROR(Visit(*db_, NewestFirst(prefix, newest), EndOf(prefix), limit, take));
  return jobs;
}

absl::StatusOr<std::vector<std::string>> JobStore::ListEndedBefore(double time,
                                                                   size_t limit) const {
  std::vector<std::string> ids;
  ZEROD_RETURN_IF_ERROR(
      Visit(*db_, kTimePrefix, TimePrefix(std::max(time, 0.0)), limit, [&](auto key, auto) {
        ids.push_back(absl::StrCat(SequenceOf(key)));
        return absl::OkStatus();
      }));
  return ids;
}

absl::StatusOr<std::vector<JobStore::FolderUse>> JobStore::ListFolderUses(std::string_view folder,
                                                                          bool below) const {
  constexpr size_t kMostBelow = 1000;
  const std::string prefix = absl::StrCat(kFolderPrefix, folder, below ? "" : "\n");
  std::vector<FolderUse> uses;
  ZEROD_RETURN_IF_ERROR(
      Visit(*db_, prefix, EndOf(prefix), below ? kMostBelow : 1, [&](auto key, auto owner) {
        const std::string_view path = key.substr(0, key.rfind('\n')).substr(kFolderPrefix.size());
        if (uses.empty() || uses.back().folder != path)
          uses.push_back({std::string(path), SequenceOf(key), std::string(owner)});
        return absl::OkStatus();
      }));
  return uses;
}

absl::StatusOr<std::vector<v1::User>> JobStore::ReadUsers() const {
  return Scan<v1::User>(*db_, kUserPrefix, kUserPrefix, kAll);
}

absl::StatusOr<bool> JobStore::IsBackup() const {
  ZEROD_ASSIGN_OR_RETURN(const std::string mark, Find(*db_, kBackupKey));
  return !mark.empty();
}

JobStore::Snapshot JobStore::TakeSnapshot() const {
  const std::shared_ptr<rocksdb::Iterator> it(db_->NewIterator(rocksdb::ReadOptions()));
  it->SeekToFirst();
  return [it, this](size_t bytes) -> absl::StatusOr<std::vector<v1::StoredValue>> {
    std::vector<v1::StoredValue> values;
    for (size_t taken = 0; taken < bytes && it->Valid(); it->Next()) {
      v1::StoredValue& stored = values.emplace_back();
      stored.set_key(it->key().ToStringView());
      stored.set_value(it->value().ToStringView());
      taken += it->key().size() + it->value().size();
    }
    ZEROD_RETURN_IF_ERROR(Check(it->status(), db_->GetName()));
    return values;
  };
}

}  // namespace zerod
