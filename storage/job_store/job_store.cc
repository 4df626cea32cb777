// Opens a store, and writes to it. keys.h has the format, whose number is in a file of its own, so
// it can be read before RocksDB touches anything.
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
#include <set>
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
#include "storage/job_store/keys.h"
#include "storage/job_store/locking_env.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using namespace job_keys;  // NOLINT(google-build-using-namespace)

constexpr int kFormat = JobStore::kFormat;
constexpr size_t kWriteBufferBytes = 1 << 20;
constexpr size_t kTableBlockBytes = 64 << 10;
constexpr int kMostOpenFiles = 20;  // The least that RocksDB takes.
constexpr std::string_view kFormatPrefix = "zerod job store ";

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

absl::Status WriteFormat(const fs::path& dir) {
  std::error_code error;
  fs::create_directories(dir, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot create " + dir.native());
  rocksdb::Env* env = rocksdb::Env::Default();
  const std::string text = absl::StrCat(kFormatPrefix, kFormat, "\n");
  ZEROD_RETURN_IF_ERROR(
      Check(rocksdb::WriteStringToFile(env, text, dir / "FORMAT.new", /*should_sync=*/true),
            dir.native()));
  ZEROD_RETURN_IF_ERROR(Check(env->RenameFile(dir / "FORMAT.new", dir / "FORMAT"), dir.native()));
  std::unique_ptr<rocksdb::Directory> folder;
  ZEROD_RETURN_IF_ERROR(Check(env->NewDirectory(dir, &folder), dir.native()));
  return Check(folder->Fsync(), dir.native());
}

void PutMembers(rocksdb::WriteBatch& batch, std::string_view job_id, const v1::JobStatus& status) {
  v1::JobStatus members;
  *members.mutable_members() = status.members();
  *members.mutable_local_ranks() = status.local_ranks();
  batch.Put(MembersKey(job_id), members.SerializeAsString());
}

void AddTo(rocksdb::WriteBatch& batch, const v1::Job& job) {
  v1::Job fixed = job;
  fixed.clear_status();
  fixed.clear_checkpoints();
  batch.Put(JobKey(job.id()), fixed.SerializeAsString());
  batch.Delete(SpecKey(job.id()));
  batch.Put(OpenKey(job.id()), "");
  batch.Put(RequestKey(job.request_id()), job.id());
  batch.Put(StatusKey(job.id()), job.status().SerializeAsString());
  PutMembers(batch, job.id(), job.status());
  batch.Put(CheckpointsKey(job.id()), job.checkpoints().SerializeAsString());
}

void AddTo(rocksdb::WriteBatch& batch, const JobUpdate& update) {
  const auto& [job_id, change, keeps_members] = update;
  const int64_t step = change.status.step_state().step();
  batch.Put(StatusKey(job_id), change.status.SerializeAsString());
  if (!keeps_members) PutMembers(batch, job_id, change.status);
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

// Each key, besides EndedKey(), by which an ended job is found.
std::vector<std::string> IndexKeys(const EndedJob& job) {
  const v1::JobStatus& status = job.outline.status();
  const int64_t sequence = job.outline.sequence();
  std::set<std::string> prefixes;
  for (const std::string& owner : {std::string(), status.owner()}) {
    prefixes.insert(ListPrefix({.owner = owner}));
    prefixes.insert(ListPrefix({.owner = owner, .state = status.state()}));
    prefixes.insert(ListPrefix({.owner = owner, .name = job.outline.name()}));
  }
  prefixes.erase(std::string(kEndedPrefix));
  if (!job.folder.empty()) prefixes.insert(absl::StrCat(kFolderPrefix, job.folder, "\n"));
  std::vector<std::string> keys;
  keys.reserve(prefixes.size() + 1);
  for (const std::string& prefix : prefixes) keys.push_back(NewestFirst(prefix, sequence));
  if (status.end_time() > 0) keys.push_back(NewestFirst(TimePrefix(status.end_time()), sequence));
  return keys;
}

void AddTo(rocksdb::WriteBatch& batch, const EndedJob& job) {
  batch.Delete(OpenKey(job.outline.id()));
  batch.Put(EndedKey(job.outline.sequence()), job.outline.SerializeAsString());
  for (const std::string& key : IndexKeys(job)) batch.Put(key, job.outline.status().owner());
}

void AddTo(rocksdb::WriteBatch& batch, const RemovedJob& removed) {
  const v1::Job& job = removed.filed.outline;
  const std::string& id = job.id();
  for (const std::string& key : IndexKeys(removed.filed)) batch.Delete(key);
  for (const std::string& key :
       {JobKey(id), SpecKey(id), StatusKey(id), MembersKey(id), CheckpointsKey(id),
        RequestKey(job.request_id()), EndedKey(job.sequence())}) {
    batch.Delete(key);
  }
  for (const std::string& prefix :
       {StepPrefix(id), EventPrefix(id), EvalPrefix(id), MeetPrefix(id)})
    batch.DeleteRange(prefix, EndOf(prefix));
  batch.Put(kSequenceKey, absl::StrCat(removed.last_sequence));
}

void AddTo(rocksdb::WriteBatch& batch, const v1::User& user) {
  batch.Put(absl::StrCat(kUserPrefix, user.name()), user.SerializeAsString());
}

void AddTo(rocksdb::WriteBatch& batch, const RemovedUser& user) {
  batch.Delete(absl::StrCat(kUserPrefix, user.name));
}

void AddTo(rocksdb::WriteBatch& batch, const BackupMark& mark) {
  mark.is_backup ? batch.Put(kBackupKey, "1") : batch.Delete(kBackupKey);
}

void AddTo(rocksdb::WriteBatch& batch, const v1::StoredValue& stored) {
  batch.Put(stored.key(), stored.value());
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
  if (!has_database) ZEROD_RETURN_IF_ERROR(WriteFormat(dir));
  ZEROD_RETURN_IF_ERROR(Check(rocksdb::DB::Open(options, dir, &db), dir.native()));
  Descriptor written(open((dir / "WRITTEN").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
  if (!written.valid()) return absl::ErrnoToStatus(errno, "cannot write in " + dir.native());
  std::unique_ptr<JobStore> store(new JobStore(std::move(db), std::move(written)));
  if (has_database && format < kFormat) {
    // Each job is written anew, and so becomes open. The format rises last: until then an older
    // zerod may still use the store, and this is done again.
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs, store->ReadJobs());
    ZEROD_RETURN_IF_ERROR(store->Write(std::vector<JobWrite>(jobs.begin(), jobs.end())));
    ZEROD_RETURN_IF_ERROR(WriteFormat(dir));
  }
  return store;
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

}  // namespace zerod
