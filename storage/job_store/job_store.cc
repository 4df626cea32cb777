// Format 2 is a RocksDB folder with these keys:
//
//   job/ID           a Job without its status and checkpoints, written once
//   spec/ID          its JobSpec, if it came as a request and has been prepared
//   status/ID        its JobStatus
//   checkpoints/ID   its Checkpoints
//   step/ID/NUMBER   a StepRecord; NUMBER has 19 digits, so the keys sort by it
//   event/ID/NUMBER  a JobEvent
//   eval/ID/NUMBER   the JobEvent of that step's evaluation, if it is not void
//   meet/ID/KEY      a value of the current generation's rendezvous
//
// The format's number is in a file of its own, so it can be read before RocksDB touches anything.
// Format 1 has no requests and no cancelled jobs, and becomes format 2 as it is.
//
// RocksDB takes a log that is cut, missing or has a wrong length in it for one whose last write was
// interrupted, and drops the rest. So the file WRITTEN has the sequence number that was durable
// before the latest write. It may be behind or missing, but a store with less has lost something.

#include "storage/job_store/job_store.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "rocksdb/db.h"
#include "rocksdb/env.h"
#include "rocksdb/listener.h"
#include "rocksdb/table.h"
#include "rocksdb/write_batch.h"
#include "storage/job_store/locking_env.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 2;
constexpr size_t kWriteBufferBytes = 1 << 20;
constexpr size_t kTableBlockBytes = 64 << 10;
constexpr int kMostOpenFiles = 20;  // The least that RocksDB takes.
constexpr std::string_view kFormatPrefix = "zerod job store ";
constexpr std::string_view kJobPrefix = "job/";

std::string StatusKey(std::string_view id) { return absl::StrCat("status/", id); }
std::string SpecKey(std::string_view id) { return absl::StrCat("spec/", id); }
std::string CheckpointsKey(std::string_view id) { return absl::StrCat("checkpoints/", id); }
std::string StepPrefix(std::string_view id) { return absl::StrCat("step/", id, "/"); }
std::string EventPrefix(std::string_view id) { return absl::StrCat("event/", id, "/"); }
std::string EvalPrefix(std::string_view id) { return absl::StrCat("eval/", id, "/"); }
std::string MeetPrefix(std::string_view id) { return absl::StrCat("meet/", id, "/"); }
std::string Numbered(std::string_view prefix, int64_t number) {
  return absl::StrCat(prefix, absl::Dec(number, absl::kZeroPad19));
}
// The first key after all that start with `prefix`.
std::string EndOf(std::string prefix) {
  ++prefix.back();
  return prefix;
}

absl::Status Damaged(std::string_view dir, std::string_view what) {
  return absl::DataLossError(absl::StrCat("the job store in ", dir, " is damaged: ", what));
}

absl::Status Check(const rocksdb::Status& status, std::string_view dir) {
  if (status.ok()) return absl::OkStatus();
  if (status.IsCorruption()) return Damaged(dir, status.ToString());
  return absl::InternalError(absl::StrCat("the job store in ", dir, ": ", status.ToString()));
}

uint64_t ReadWritten(const fs::path& dir) {
  std::string text;
  uint64_t sequence = 0;
  const bool known =
      rocksdb::ReadFileToString(rocksdb::Env::Default(), dir / "WRITTEN", &text).ok() &&
      absl::SimpleAtoi(text, &sequence);
  return known ? sequence : 0;
}

// malloc would keep the most that a flush and a compaction have ever needed, holes included.
class MemoryReturner : public rocksdb::EventListener {
  void OnFlushCompleted(rocksdb::DB*, const rocksdb::FlushJobInfo&) override { malloc_trim(0); }
  void OnCompactionCompleted(rocksdb::DB*, const rocksdb::CompactionJobInfo&) override {
    malloc_trim(0);
  }
};

// RocksDB's reader never gets past a record that has the type of a recycled log's, in a log that is
// none, and one flipped bit makes such a type. A log is blocks of records, each with a header: a
// checksum of 4 bytes, a length of 2, and the type.
absl::Status CheckRecordTypes(const fs::path& log) {
  constexpr size_t kBlockBytes = 32 << 10;
  constexpr size_t kHeaderBytes = 7;
  constexpr uint8_t kRecycledTypes[] = {5, 6, 7, 8, 11, 131};
  std::ifstream file(log, std::ios::binary);
  std::vector<uint8_t> block(kBlockBytes);
  while (const size_t size =
             file.read(reinterpret_cast<char*>(block.data()), kBlockBytes).gcount()) {
    for (size_t at = 0; at + kHeaderBytes <= size;
         at += kHeaderBytes + block[at + 4] + size_t{256} * block[at + 5]) {
      if (std::ranges::count(kRecycledTypes, block[at + 6]) == 0) continue;
      return Damaged(log.parent_path().native(), log.filename().native() + " has a bad record");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenIfWhole(const rocksdb::Options& options,
                                                         const fs::path& dir) {
  const uint64_t written = ReadWritten(dir);
  std::error_code unlisted;  // RocksDB then says why.
  for (const fs::path& file : fs::directory_iterator(dir, unlisted)) {
    if (file.extension() == ".log" || file.filename().native().starts_with("MANIFEST-")) {
      ZEROD_RETURN_IF_ERROR(CheckRecordTypes(file));
    }
  }
  std::unique_ptr<rocksdb::DB> db;
  ZEROD_RETURN_IF_ERROR(Check(rocksdb::DB::OpenForReadOnly(options, dir, &db), dir.native()));
  if (db->GetLatestSequenceNumber() >= written) return db;
  return Damaged(dir.native(), absl::StrCat("its log ends after ", db->GetLatestSequenceNumber(),
                                            " changes, and at least ", written, " were written"));
}

absl::StatusOr<int> ReadFormat(const fs::path& dir) {
  std::string text;
  ZEROD_RETURN_IF_ERROR(Check(
      rocksdb::ReadFileToString(rocksdb::Env::Default(), dir / "FORMAT", &text), dir.native()));
  std::string_view number = text;
  int format = 0;
  if (!absl::ConsumePrefix(&number, kFormatPrefix) || !absl::SimpleAtoi(number, &format)) {
    return Damaged(dir.native(), "its FORMAT file has no version");
  }
  if (format <= kFormat) return format;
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

void AddTo(rocksdb::WriteBatch& batch, const v1::Job& job) {
  v1::Job fixed = job;
  fixed.clear_status();
  fixed.clear_checkpoints();
  batch.Put(absl::StrCat(kJobPrefix, job.id()), fixed.SerializeAsString());
  batch.Put(StatusKey(job.id()), job.status().SerializeAsString());
  batch.Put(CheckpointsKey(job.id()), job.checkpoints().SerializeAsString());
}

void AddTo(rocksdb::WriteBatch& batch, const JobUpdate& update) {
  const auto& [job_id, change] = update;
  const int64_t step = change.status.step_state().step();
  batch.Put(StatusKey(job_id), change.status.SerializeAsString());
  if (change.step) batch.Put(Numbered(StepPrefix(job_id), step), change.step->SerializeAsString());
  if (change.spec) batch.Put(SpecKey(job_id), change.spec->SerializeAsString());
  if (change.checkpoints) {
    batch.Put(CheckpointsKey(job_id), change.checkpoints->SerializeAsString());
  }
  for (const v1::JobEvent& event : change.events) {
    batch.Put(Numbered(EventPrefix(job_id), event.number()), event.SerializeAsString());
    if (event.kind() == v1::JOB_EVENT_KIND_EVALUATED) {
      batch.Put(Numbered(EvalPrefix(job_id), event.step()), event.SerializeAsString());
    }
  }
  if (change.drops_later_steps()) {
    for (const std::string& prefix : {StepPrefix(job_id), EvalPrefix(job_id)}) {
      batch.DeleteRange(Numbered(prefix, step + 1), EndOf(prefix));
    }
  }
  if (change.ends_generation) batch.DeleteRange(MeetPrefix(job_id), EndOf(MeetPrefix(job_id)));
}

void AddTo(rocksdb::WriteBatch& batch, const RendezvousValue& entry) {
  batch.Put(MeetPrefix(entry.job_id) + entry.key, entry.value);
}

absl::Status Get(rocksdb::DB& db, const std::string& key, google::protobuf::MessageLite& message) {
  std::string bytes;
  ZEROD_RETURN_IF_ERROR(Check(db.Get(rocksdb::ReadOptions(), key, &bytes), db.GetName()));
  return message.ParseFromString(bytes) ? absl::OkStatus()
                                        : Damaged(db.GetName(), "cannot read " + key);
}

template <typename Message>
absl::StatusOr<std::vector<Message>> Scan(rocksdb::DB& db, std::string_view prefix,
                                          std::string_view first, size_t limit) {
  std::vector<Message> messages;
  // Without a bound, the step past the last key would walk over all that was deleted beyond it.
  const std::string end = EndOf(std::string(prefix));
  const rocksdb::Slice bound = end;
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;
  const std::unique_ptr<rocksdb::Iterator> it(db.NewIterator(options));
  for (it->Seek(first); messages.size() < limit && it->Valid(); it->Next()) {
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
  ZEROD_ASSIGN_OR_RETURN(const int format, has_format ? ReadFormat(dir) : 0);
  const bool has_database = fs::exists(dir / "CURRENT", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + dir.native());
  if (has_database && !has_format) return Damaged(dir.native(), "it has no FORMAT file");

  rocksdb::Options options;
  options.env = LockingEnv();
  options.create_if_missing = true;
  options.allow_fallocate = false;  // It would reserve 70 MB for a job of a few steps.
  options.max_file_opening_threads = 1;
  // Each step adds to the store. With the defaults, 64 MiB of that would gather in memory,
  // and every table would stay open.
  options.write_buffer_size = kWriteBufferBytes;
  options.max_open_files = kMostOpenFiles;
  options.table_cache_numshardbits = 0;  // Each shard of that cache would keep a table open.
  options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
  // So would the blocks that were read, and each table's index. The kernel caches them well enough.
  rocksdb::BlockBasedTableOptions tables;
  tables.no_block_cache = true;
  tables.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  // A compaction holds its new table's index, which has an entry for each block, and two buffers.
  tables.block_size = options.writable_file_max_buffer_size = kTableBlockBytes;
  options.compaction_readahead_size = 0;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(tables));
  options.listeners.push_back(std::make_shared<MemoryReturner>());
  options.keep_log_file_num = 2;
  options.db_host_id = "";
  // The default stops at the first bad checksum, in silence.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  std::unique_ptr<rocksdb::DB> db;
  // Also before opening it for writing, which would delete a damaged log.
  if (has_database) {
    ZEROD_ASSIGN_OR_RETURN(db, OpenIfWhole(options, dir));
  }
  if (mode == Mode::kReadOnly) {
    if (!has_database) return absl::NotFoundError("there is no job store in " + dir.native());
    return std::unique_ptr<JobStore>(new JobStore(std::move(db), Descriptor()));
  }
  if (!has_database && ReadWritten(dir) > 0) return Damaged(dir.native(), "it has no CURRENT file");
  db.reset();
  if (format < kFormat) ZEROD_RETURN_IF_ERROR(WriteFormat(dir));
  ZEROD_RETURN_IF_ERROR(Check(rocksdb::DB::Open(options, dir, &db), dir.native()));
  Descriptor written(open((dir / "WRITTEN").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
  if (!written.valid()) return absl::ErrnoToStatus(errno, "cannot write in " + dir.native());
  return std::unique_ptr<JobStore>(new JobStore(std::move(db), std::move(written)));
}

JobStore::JobStore(std::unique_ptr<rocksdb::DB> db, Descriptor written)
    : db_(std::move(db)), written_(std::move(written)) {}
JobStore::JobStore(JobStore&& other) noexcept = default;
JobStore::~JobStore() = default;

absl::Status JobStore::Write(absl::Span<const JobWrite> writes) {
  rocksdb::WriteBatch batch;
  for (const JobWrite& write : writes) {
    std::visit([&batch](const auto& one) { AddTo(batch, one); }, write);
  }
  const std::string durable = Numbered("", static_cast<int64_t>(db_->GetLatestSequenceNumber()));
  if (pwrite(written_.get(), durable.data(), durable.size(), 0) < 0) {
    return absl::ErrnoToStatus(errno, "the job store in " + db_->GetName());
  }
  rocksdb::WriteOptions options;
  options.sync = true;
  return Check(db_->Write(options, &batch), db_->GetName());
}

absl::StatusOr<std::vector<v1::Job>> JobStore::ReadJobs() const {
  ZEROD_ASSIGN_OR_RETURN(
      std::vector<v1::Job> jobs,
      Scan<v1::Job>(*db_, kJobPrefix, kJobPrefix, std::numeric_limits<size_t>::max()));
  for (v1::Job& job : jobs) {
    ZEROD_RETURN_IF_ERROR(Get(*db_, StatusKey(job.id()), *job.mutable_status()));
    ZEROD_RETURN_IF_ERROR(Get(*db_, CheckpointsKey(job.id()), *job.mutable_checkpoints()));
    std::string ignored;
    if (!db_->Get(rocksdb::ReadOptions(), SpecKey(job.id()), &ignored).IsNotFound()) {
      ZEROD_RETURN_IF_ERROR(Get(*db_, SpecKey(job.id()), *job.mutable_spec()));
    }
  }
  std::ranges::sort(jobs, {}, &v1::Job::sequence);
  return jobs;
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
  const std::unique_ptr<rocksdb::Iterator> it(db_->NewIterator(rocksdb::ReadOptions()));
  for (it->Seek(prefix); it->Valid() && it->key().starts_with(prefix); it->Next()) {
    values[it->key().ToString().substr(prefix.size())] = it->value().ToString();
  }
  ZEROD_RETURN_IF_ERROR(Check(it->status(), db_->GetName()));
  return values;
}

}  // namespace zerod
