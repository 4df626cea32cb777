// Format 1 is a RocksDB folder with these keys:
//
//   job/ID          a Job without its status, written once
//   status/ID       its JobStatus
//   step/ID/NUMBER  a StepRecord; NUMBER has 19 digits, so the keys sort by step
//
// The format's number is in a file of its own, so it can be read before RocksDB touches anything.

#include "storage/job_store.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "rocksdb/db.h"
#include "rocksdb/env.h"
#include "rocksdb/write_batch.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 1;
constexpr std::string_view kFormatPrefix = "zerod job store ";
constexpr std::string_view kJobPrefix = "job/";

std::string StatusKey(std::string_view id) { return absl::StrCat("status/", id); }
std::string StepPrefix(std::string_view id) { return absl::StrCat("step/", id, "/"); }
std::string StepKey(std::string_view id, int64_t step) {
  return absl::StrCat(StepPrefix(id), absl::Dec(step, absl::kZeroPad19));
}

absl::Status Check(const rocksdb::Status& status, std::string_view dir) {
  if (status.ok()) return absl::OkStatus();
  return {status.IsCorruption() ? absl::StatusCode::kDataLoss : absl::StatusCode::kInternal,
          absl::StrCat("the job store in ", dir, ": ", status.ToString())};
}

absl::Status Damaged(std::string_view dir, std::string_view what) {
  return absl::DataLossError(absl::StrCat("the job store in ", dir, " is damaged: ", what));
}

absl::Status CheckFormat(const fs::path& dir) {
  std::string text;
  ZEROD_RETURN_IF_ERROR(Check(
      rocksdb::ReadFileToString(rocksdb::Env::Default(), dir / "FORMAT", &text), dir.native()));
  std::string_view number = text;
  int format = 0;
  if (!absl::ConsumePrefix(&number, kFormatPrefix) || !absl::SimpleAtoi(number, &format)) {
    return Damaged(dir.native(), "its FORMAT file has no version");
  }
  if (format <= kFormat) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the job store in ", dir.native(), " has format ", format,
                   ", and this zerod reads up to ", kFormat, ": use a newer zerod"));
}

// RocksDB syncs the folder when it creates the database.
absl::Status WriteFormat(const fs::path& dir) {
  std::error_code error;
  fs::create_directories(dir, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot create " + dir.native());
  rocksdb::Env* env = rocksdb::Env::Default();
  const std::string text = absl::StrCat(kFormatPrefix, kFormat, "\n");
  ZEROD_RETURN_IF_ERROR(
      Check(rocksdb::WriteStringToFile(env, text, dir / "FORMAT.new", /*should_sync=*/true),
            dir.native()));
  return Check(env->RenameFile(dir / "FORMAT.new", dir / "FORMAT"), dir.native());
}

absl::Status WriteSynced(rocksdb::DB& db, rocksdb::WriteBatch& batch) {
  rocksdb::WriteOptions options;
  options.sync = true;
  return Check(db.Write(options, &batch), db.GetName());
}

template <typename Message>
absl::StatusOr<std::vector<Message>> Scan(rocksdb::DB& db, std::string_view prefix,
                                          std::string_view first, size_t limit) {
  std::vector<Message> messages;
  const std::unique_ptr<rocksdb::Iterator> it(db.NewIterator(rocksdb::ReadOptions()));
  for (it->Seek(first); messages.size() < limit && it->Valid() && it->key().starts_with(prefix);
       it->Next()) {
    if (!messages.emplace_back().ParseFromString(it->value().ToStringView())) {
      return Damaged(db.GetName(), "cannot read " + it->key().ToString());
    }
  }
  ZEROD_RETURN_IF_ERROR(Check(it->status(), db.GetName()));
  return messages;
}

}  // namespace

absl::StatusOr<std::unique_ptr<JobStore>> JobStore::Open(const fs::path& dir, Mode mode) {
  std::error_code error;
  const bool has_format = fs::exists(dir / "FORMAT", error);
  if (has_format) ZEROD_RETURN_IF_ERROR(CheckFormat(dir));
  const bool has_database = fs::exists(dir / "CURRENT", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + dir.native());
  if (has_database && !has_format) return Damaged(dir.native(), "it has no FORMAT file");

  rocksdb::Options options;
  options.create_if_missing = true;
  options.allow_fallocate = false;  // It would reserve 70 MB for a job of a few steps.
  options.max_file_opening_threads = 1;
  options.keep_log_file_num = 2;
  options.db_host_id = "";
  std::unique_ptr<rocksdb::DB> db;
  if (mode == Mode::kReadOnly) {
    if (!has_database) return absl::NotFoundError("there is no job store in " + dir.native());
    ZEROD_RETURN_IF_ERROR(Check(rocksdb::DB::OpenForReadOnly(options, dir, &db), dir.native()));
  } else {
    if (!has_format) ZEROD_RETURN_IF_ERROR(WriteFormat(dir));
    ZEROD_RETURN_IF_ERROR(Check(rocksdb::DB::Open(options, dir, &db), dir.native()));
  }
  return std::unique_ptr<JobStore>(new JobStore(std::move(db)));
}

JobStore::JobStore(std::unique_ptr<rocksdb::DB> db) : db_(std::move(db)) {}
JobStore::~JobStore() = default;

absl::Status JobStore::AddJob(const v1::Job& job) {
  v1::Job fixed = job;
  fixed.clear_status();
  rocksdb::WriteBatch batch;
  batch.Put(absl::StrCat(kJobPrefix, job.id()), fixed.SerializeAsString());
  batch.Put(StatusKey(job.id()), job.status().SerializeAsString());
  return WriteSynced(*db_, batch);
}

absl::Status JobStore::Update(std::string_view job_id, const v1::JobStatus& status,
                              const v1::StepRecord* step) {
  rocksdb::WriteBatch batch;
  batch.Put(StatusKey(job_id), status.SerializeAsString());
  if (step != nullptr) {
    batch.Put(StepKey(job_id, step->decision().next().step()), step->SerializeAsString());
  }
  return WriteSynced(*db_, batch);
}

absl::StatusOr<std::vector<v1::Job>> JobStore::ReadJobs() const {
  ZEROD_ASSIGN_OR_RETURN(
      std::vector<v1::Job> jobs,
      Scan<v1::Job>(*db_, kJobPrefix, kJobPrefix, std::numeric_limits<size_t>::max()));
  for (v1::Job& job : jobs) {
    std::string bytes;
    ZEROD_RETURN_IF_ERROR(
        Check(db_->Get(rocksdb::ReadOptions(), StatusKey(job.id()), &bytes), db_->GetName()));
    if (!job.mutable_status()->ParseFromString(bytes)) {
      return Damaged(db_->GetName(), "cannot read " + StatusKey(job.id()));
    }
  }
  std::ranges::sort(jobs, {}, &v1::Job::sequence);
  return jobs;
}

absl::StatusOr<std::vector<v1::StepRecord>> JobStore::ReadSteps(std::string_view job_id,
                                                                int64_t after_step,
                                                                size_t limit) const {
  return Scan<v1::StepRecord>(*db_, StepPrefix(job_id), StepKey(job_id, after_step + 1), limit);
}

}  // namespace zerod
