#include "storage/job_store/job_store.h"

#include <gtest/gtest.h>
#include <malloc.h>

#include <map>
#include <string>

#include "storage/files.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using Mode = JobStore::Mode;

std::map<fs::path, std::string> Snapshot(const fs::path& dir) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::directory_iterator(dir)) files[entry] = ReadFile(entry).value();
  return files;
}

void AddJob(JobStore& store, int sequence, int steps) {
  v1::Job job;
  job.set_id(std::to_string(sequence));
  job.set_sequence(sequence);
  job.mutable_spec()->set_steps(steps);
  ASSERT_TRUE(store.Write({job}).ok());
  for (int step = 1; step <= steps; ++step) {
    v1::StepRecord record;
    record.mutable_decision()->mutable_next()->set_step(step);
    record.mutable_decision()->set_loss(100 * sequence + step);
    job.mutable_status()->mutable_step_state()->set_step(step);
    ASSERT_TRUE(store.Write({JobUpdate{job.id(), {.status = job.status(), .step = record}}}).ok());
  }
}

std::vector<double> Losses(const JobStore& store, std::string_view id, int after, size_t limit) {
  const std::vector<v1::StepRecord> records = store.ReadSteps(id, after, limit).value();
  std::vector<double> losses;
  losses.reserve(records.size());
  for (const v1::StepRecord& record : records) losses.push_back(record.decision().loss());
  return losses;
}

TEST(JobStore, JobsAndStepsComeBackInOrderAndApart) {
  const TempDir dir;
  {
    const std::unique_ptr<JobStore> store = JobStore::Open(dir / "db", Mode::kReadWrite).value();
    AddJob(*store, 1, 11);
    AddJob(*store, 2, 0);
    AddJob(*store, 10, 1);
    EXPECT_FALSE(JobStore::Open(dir / "db", Mode::kReadWrite).ok());
  }
  const auto before = Snapshot(dir / "db");
  const std::unique_ptr<JobStore> store = JobStore::Open(dir / "db", Mode::kReadOnly).value();
  const std::vector<v1::Job> jobs = store->ReadJobs().value();
  ASSERT_EQ(jobs.size(), 3);
  EXPECT_EQ(jobs[0].spec().steps(), 11);
  EXPECT_EQ(jobs[0].status().step_state().step(), 11);
  EXPECT_EQ(jobs[2].id(), "10");
  EXPECT_EQ(Losses(*store, "1", 8, 100), (std::vector<double>{109, 110, 111}));
  EXPECT_EQ(Losses(*store, "1", 0, 2), (std::vector<double>{101, 102}));
  EXPECT_TRUE(Losses(*store, "2", 0, 100).empty());
  EXPECT_EQ(Snapshot(dir / "db"), before);
}

// What is in the write-ahead logs is in memory too.
TEST(JobStore, ALongHistoryDoesNotGatherInMemory) {
  constexpr int kSteps = 200;
  const TempDir dir;
  {
    const std::unique_ptr<JobStore> store = JobStore::Open(dir / "db", Mode::kReadWrite).value();
    AddJob(*store, 1, 0);
    JobChange change{.step = v1::StepRecord()};
    change.step->mutable_decision()->set_reason(std::string(100000, 'a'));
    for (int step = 1; step <= kSteps; ++step) {
      change.status.mutable_step_state()->set_step(step);
      ASSERT_TRUE(store->Write({JobUpdate{"1", change}}).ok());
    }
  }
  uintmax_t logged = 0;
  for (const auto& entry : fs::directory_iterator(dir / "db")) {
    if (entry.path().extension() == ".log") logged += entry.file_size();
  }
  EXPECT_LT(logged, 5 << 20);
  EXPECT_EQ(Losses(*JobStore::Open(dir / "db", Mode::kReadOnly).value(), "1", 0, 1000).size(),
            kSteps);
}

TEST(JobStore, WhatAnOpenStoreHoldsDoesNotGrowWithItsHistory) {
  const TempDir dir;
  const auto held_after = [&](int first, int last) {
    std::vector<JobWrite> writes;
    JobChange change{.step = v1::StepRecord()};
    change.step->mutable_decision()->set_reason(std::string(4000, 'a'));
    for (int step = first; step <= last; ++step) {
      change.status.mutable_step_state()->set_step(step);
      writes.emplace_back(JobUpdate{"1", change});
    }
    EXPECT_TRUE(JobStore::Open(dir / "db", Mode::kReadWrite).value()->Write(writes).ok());
    EXPECT_TRUE(JobStore::Open(dir / "db", Mode::kReadWrite).ok());  // Its log becomes a table.
    const auto in_use = [] { return static_cast<int64_t>(mallinfo2().uordblks); };
    const int64_t before = in_use();
    const std::unique_ptr<JobStore> store = JobStore::Open(dir / "db", Mode::kReadOnly).value();
    EXPECT_EQ(Losses(*store, "1", 0, last).size(), last);
    return in_use() - before;
  };
  const int64_t early = held_after(1, 100);
  EXPECT_LE(held_after(101, 10000), early + (32 << 10));
}

TEST(JobStore, EndingAGenerationDropsItsLaterStepsAndItsRendezvousOnly) {
  const TempDir dir;
  const std::unique_ptr<JobStore> store = JobStore::Open(dir / "db", Mode::kReadWrite).value();
  AddJob(*store, 1, 11);
  AddJob(*store, 10, 3);
  for (const char* id : {"1", "10"})
    ASSERT_TRUE(store->Write({RendezvousValue{id, "\xff", id}}).ok());
  JobChange change{.ends_generation = true};
  change.status.mutable_step_state()->set_step(2);
  ASSERT_TRUE(store->Write({JobUpdate{"1", change}}).ok());
  EXPECT_EQ(Losses(*store, "1", 0, 100), (std::vector<double>{101, 102}));
  EXPECT_TRUE(store->ReadRendezvous("1").value().empty());
  EXPECT_EQ(Losses(*store, "10", 0, 100).size(), 3);
  EXPECT_EQ(store->ReadRendezvous("10").value().at("\xff"), "10");
}

TEST(JobStore, TheWritesOfAGroupTakeEffectInOrder) {
  const TempDir dir;
  const std::unique_ptr<JobStore> store = JobStore::Open(dir / "db", Mode::kReadWrite).value();
  ASSERT_TRUE(
      store
          ->Write({RendezvousValue{"1", "before", ""}, JobUpdate{"1", {.ends_generation = true}},
                   RendezvousValue{"1", "after", ""}})
          .ok());
  EXPECT_EQ(store->ReadRendezvous("1").value(),
            (std::map<std::string, std::string>{{"after", ""}}));
}

// Six jobs, which are only in RocksDB's log so far.
class DamagedLog : public testing::Test {
 protected:
  DamagedLog() {
    const std::unique_ptr<JobStore> store = JobStore::Open(db_, Mode::kReadWrite).value();
    for (const auto& entry : fs::directory_iterator(db_)) {
      if (entry.path().extension() == ".log") log_ = entry;
    }
    for (int job = 1; job <= 6; ++job) {
      last_record_ = fs::file_size(log_);
      AddJob(*store, job, 0);
    }
    bytes_ = ReadFile(log_).value();
  }

  testing::AssertionResult IsRefused(Mode mode = Mode::kReadWrite) const {
    return FailsWith(JobStore::Open(db_, mode).status(), db_.native() + " is damaged",
                     absl::StatusCode::kDataLoss);
  }

  const TempDir dir_;
  const fs::path db_ = dir_ / "db";
  fs::path log_;
  std::string bytes_;
  size_t last_record_ = 0;
};

TEST_F(DamagedLog, AFlippedBitIsRefusedAndNothingIsChanged) {
  // Each byte of a record: its checksum, its length, its type and its data.
  const size_t record_bytes = bytes_.size() - last_record_;
  for (size_t offset = record_bytes; offset < 2 * record_bytes; ++offset) {
    std::string flipped = bytes_;
    flipped[offset] ^= 4;
    dir_.Write(log_, flipped);
    const auto before = Snapshot(db_);
    EXPECT_TRUE(IsRefused()) << offset;
    ASSERT_EQ(Snapshot(db_), before) << offset;
  }
  EXPECT_TRUE(IsRefused(Mode::kReadOnly));
}

TEST_F(DamagedLog, OneThatIsCutOrMissingIsRefused) {
  fs::resize_file(log_, bytes_.size() / 2);
  EXPECT_TRUE(IsRefused());
  fs::remove(log_);
  EXPECT_TRUE(IsRefused());
  fs::remove(db_ / "CURRENT");
  EXPECT_TRUE(IsRefused());
}

TEST_F(DamagedLog, ATornLastRecordIsNoDamage) {
  for (const size_t size : {bytes_.size() - 1, last_record_ + 3}) {
    fs::resize_file(log_, size);
    EXPECT_EQ(JobStore::Open(db_, Mode::kReadOnly).value()->ReadJobs().value().size(), 5);
  }
  AddJob(*JobStore::Open(db_, Mode::kReadWrite).value(), 6, 1);
  EXPECT_EQ(JobStore::Open(db_, Mode::kReadWrite).value()->ReadJobs().value().size(), 6);
}

TEST(JobStore, ReadingCreatesNoStore) {
  const TempDir dir;
  EXPECT_TRUE(absl::IsNotFound(JobStore::Open(dir / "db", Mode::kReadOnly).status()));
  EXPECT_FALSE(fs::exists(dir / "db"));
}

class StoredFormat : public testing::Test {
 protected:
  StoredFormat() { fs::copy(SourcePath("tests/fixtures/job_store_v1"), dir_.path()); }

  const TempDir dir_;
};

// The fixture is what zerod 0.1 left of an fp16 job whose second step overflowed.
TEST_F(StoredFormat, Format1StillOpens) {
  const std::unique_ptr<JobStore> store = JobStore::Open(dir_.path(), Mode::kReadWrite).value();
  const v1::Job job = store->ReadJobs().value().at(0);
  EXPECT_EQ(job.spec().steps(), 3);
  EXPECT_EQ(job.spec().export_precision(), v1::PRECISION_FP32);
  EXPECT_EQ(job.status().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job.checkpoints().kept(0).step_state().step(), 3);
  EXPECT_EQ(store->ReadEvents(job.id(), 1, 1).value().at(0).kind(), v1::JOB_EVENT_KIND_SAVED);
  EXPECT_EQ(job.status().members(1).name(), "worker-1");
  EXPECT_EQ(job.status().step_state().applied(), 2);
  EXPECT_EQ(job.status().step_state().loss_scale().scale(), 128);
  EXPECT_EQ(job.status().result().weights_hash(), "hash of rank 0");
  EXPECT_EQ(Losses(*store, job.id(), 0, 100), (std::vector<double>{1.0 / 3, 1.0 / 6, 1.0 / 9}));
  EXPECT_EQ(store->ReadSteps(job.id(), 1, 1).value().at(0).decision().action(),
            v1::STEP_ACTION_SKIP_OVERFLOW);
}

TEST_F(StoredFormat, WritingRaisesTheFormatSoThatAnOlderZerodKeepsOut) {
  ASSERT_TRUE(JobStore::Open(dir_.path(), Mode::kReadOnly).ok());
  EXPECT_EQ(ReadFile(dir_ / "FORMAT").value(), "zerod job store 1\n");
  ASSERT_TRUE(JobStore::Open(dir_.path(), Mode::kReadWrite).ok());
  EXPECT_EQ(ReadFile(dir_ / "FORMAT").value(), "zerod job store 3\n");
}

// The fixture has a request that was prepared, given a learning rate and then cancelled.
TEST(JobStore, Format2StillOpens) {
  const std::unique_ptr<JobStore> store =
      JobStore::Open(SourcePath("tests/fixtures/job_store_v2"), Mode::kReadOnly).value();
  const v1::Job job = store->ReadJobs().value().at(0);
  EXPECT_EQ(job.name(), "sample");
  EXPECT_EQ(job.request().model(), "/model");
  EXPECT_EQ(job.spec().steps(), 3);
  EXPECT_EQ(job.status().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_EQ(job.status().lr_journal(), "1=0.25");
  EXPECT_EQ(store->ReadEvents(job.id(), 1, 1).value().at(0).value(), 0.25);
}

TEST_F(StoredFormat, ANewerOneIsRefusedAndLeftUntouched) {
  dir_.Write("FORMAT", "zerod job store 4\n");
  const auto before = Snapshot(dir_.path());
  EXPECT_TRUE(FailsWith(JobStore::Open(dir_.path(), Mode::kReadWrite).status(), "format 4",
                        absl::StatusCode::kFailedPrecondition));
  EXPECT_EQ(Snapshot(dir_.path()), before);
}

TEST_F(StoredFormat, ADatabaseWithNoVersionIsNotTakenForOurs) {
  fs::remove(dir_ / "FORMAT");
  EXPECT_TRUE(FailsWith(JobStore::Open(dir_.path(), Mode::kReadWrite).status(), "FORMAT",
                        absl::StatusCode::kDataLoss));
}

}  // namespace
}  // namespace zerod
