// Group commit, with a store whose syncs the test starts and ends.

#include "server/commit_queue.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "tests/server/cluster_fixture.h"

namespace zerod {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class GatedStore : public JobStore {
 public:
  // Where a write stands while it is held. A reader of the store can find it either way.
  enum class Stage { kUnwritten, kWritten };

  explicit GatedStore(JobStore&& real) : JobStore(std::move(real)) {}

  absl::Status Write(absl::Span<const JobWrite> writes) override {
    const bool early = stage == Stage::kWritten;
    if (early) EXPECT_EQ(JobStore::Write(writes), absl::OkStatus());
    const absl::MutexLock lock(mutex_);
    groups_.push_back(writes.size());
    const auto may_pass = [this] { return !holding_ || groups_.size() <= released_; };
    Await(may_pass);
    return early ? absl::OkStatus() : JobStore::Write(writes);
  }

  // Holds each write from now on, and counts them afresh.
  void HoldWrites() {
    const absl::MutexLock lock(mutex_);
    holding_ = true;
    released_ = 0;
    groups_.clear();
  }
  void ReleaseWrites() {
    const absl::MutexLock lock(mutex_);
    holding_ = false;
  }
  // Lets the writes before that one pass, and waits until it is held. From 1.
  void RunToSync(size_t number) {
    const absl::MutexLock lock(mutex_);
    released_ = number - 1;
    Await([&] { return groups_.size() >= number; });
  }
  // The number of writes in each.
  std::vector<size_t> groups() {
    const absl::MutexLock lock(mutex_);
    return groups_;
  }

  std::atomic<Stage> stage = Stage::kUnwritten;

 private:
  template <typename Done>
  void Await(const Done& done) {
    EXPECT_TRUE(mutex_.AwaitWithTimeout(absl::Condition(&done), absl::Seconds(30)))
        << "the test and the writer wait for each other";
  }

  absl::Mutex mutex_;
  bool holding_ = false;
  size_t released_ = 0;
  std::vector<size_t> groups_;
};

// Job 1 runs on the worker "a", and has taken a step. The worker "b" is free.
class CommitQueueTest : public ClusterFixture {
 protected:
  CommitQueueTest() {
    Serve(dir_ / "db");
    Join("a");
    Join("b");
    Submit(1, 1);
    Step("1");
    rank_ = Rank("1", 0);
  }

  void Serve(const std::filesystem::path& db) {
    coordinator_.reset();
    auto store = std::make_unique<GatedStore>(
        std::move(*JobStore::Open(db, JobStore::Mode::kReadWrite).value()));
    store_ = store.get();
    coordinator_ = Coordinator::Create(std::move(store), {Lease{absl::Milliseconds(10)}}).value();
  }

  void Drain() {
    store_->ReleaseWrites();
    coordinator_->Flush();
  }

  // Unlike Call(), it does not wait for the store.
  template <typename Response, typename Handler, typename Request>
  Answer<Response> Begin(Handler* handler, const Request& request) {
    Answer<Response> answer;
    coordinator_->Call(handler, request, answer.reply());
    return answer;
  }

  Answer<v1::StoreSetResponse> BeginSet(const std::string& key) {
    return Begin<v1::StoreSetResponse>(handlers::StoreSet, Text(rank_, "key: '", key, "'"));
  }

  Answer<v1::ReportStepResponse> BeginStep(int64_t step) {
    v1::ReportStepRequest request = Text(rank_);
    *request.mutable_report() = ToProto(StepReport{.step = step, .losses = {{0, 1}, {1, 1}}});
    return Begin<v1::ReportStepResponse>(handlers::ReportStep, request);
  }

  Answer<v1::WatchJobResponse> BeginWatch(const std::string& from = "") {
    Answer<v1::WatchJobResponse> answer;
    coordinator_->Open(handlers::WatchJob, Text("job_id: '1' ", from)).next(answer.reply());
    return answer;
  }

  GatedStore* store_;
  std::string rank_;
};

TEST_F(CommitQueueTest, CallsRunDuringASyncAndTheirCommitsShareTheNext) {
  store_->HoldWrites();
  const auto first = BeginSet("first");
  absl::Notification answered;
  store_->RunToSync(1);
  // Each takes the coordinator's lock. The replies of one job go out in order.
  const auto read = Begin<v1::GetJobResponse>(handlers::GetJob, Id("1"));
  coordinator_->Call(handlers::StoreGet, Text(rank_, "key: 'first'"),
                     Reply<v1::StoreGetResponse>([&](const auto&) { answered.Notify(); }));
  const auto set = BeginSet("second");
  const auto decided = BeginStep(2);
  const auto saved = Begin<v1::SaveJobResponse>(handlers::SaveJob, Id("1"));
  EXPECT_FALSE(first.came() || read.came());

  store_->RunToSync(2);
  ASSERT_TRUE(answered.WaitForNotificationWithTimeout(absl::Seconds(30)));
  EXPECT_TRUE(first.came() && read.came());
  EXPECT_FALSE(set.came() || decided.came() || saved.came());
  Drain();
  EXPECT_TRUE(set.status().ok() && decided.status().ok() && saved.status().ok());
  EXPECT_THAT(store_->groups(), ElementsAre(1, 3));
}

TEST_F(CommitQueueTest, TheCommitsOfOneCallShareASync) {
  store_->HoldWrites();
  store_->ReleaseWrites();
  EXPECT_EQ(Status(Submit(1, 1)).state(), v1::JOB_STATE_RUNNING);
  EXPECT_THAT(store_->groups(), ElementsAre(2));
}

TEST_F(CommitQueueTest, NothingIsAnnouncedBeforeItsSync) {
  const auto value = Call(handlers::StoreGet, Text(rank_, "key: 'k'"));
  Instructions("a");
  store_->HoldWrites();
  testing::internal::CaptureStderr();
  const auto set = BeginSet("k");
  const auto decided = BeginStep(2);
  const auto cancelled = Begin<v1::CancelJobResponse>(handlers::CancelJob, Id("1"));
  const auto refused = Begin<v1::HeartbeatResponse>(handlers::Heartbeat, Text(rank_));
  const auto status = Begin<v1::GetJobResponse>(handlers::GetJob, Id("1"));
  const auto watched = BeginWatch();
  const auto not_watched = BeginWatch("after_event: 99");
  store_->RunToSync(1);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_FALSE(value.came() || set.came() || decided.came() || cancelled.came());
  EXPECT_FALSE(refused.came() || status.came() || watched.came() || not_watched.came());
  EXPECT_FALSE(workers_.at("a").next.came());
  EXPECT_EQ(coordinator_->store().ReadSteps("1", 0, 9).value().size(), 1);

  testing::internal::CaptureStderr();
  Drain();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("JOB_STATE_CANCELLED"));
  EXPECT_TRUE(value.status().ok() && set.status().ok() && cancelled.status().ok());
  EXPECT_EQ(decided.value().decision().next().step(), 2);
  EXPECT_TRUE(absl::IsAborted(refused.status()));
  EXPECT_EQ(status.value().job().status().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_EQ(watched.value().status().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_TRUE(absl::IsOutOfRange(not_watched.status()));
  EXPECT_FALSE(Instructions("a").has_assignment());
}

TEST_F(CommitQueueTest, AWatcherGetsTheQueuedHistoryOnceAndNoVoidedStep) {
  for (const auto stage : {GatedStore::Stage::kUnwritten, GatedStore::Stage::kWritten}) {
    const int64_t generation = Status("1").generation();
    const int64_t events = Status("1").events();
    Step("1");
    Step("1");
    store_->stage = stage;
    store_->HoldWrites();
    Begin<v1::FailRankResponse>(handlers::FailRank, Text(rank_));
    store_->RunToSync(1);
    rank_ = absl::StrCat("rank { job_id: '1' generation: ", generation + 1, " } ");
    BeginStep(1);
    BeginStep(2);
    const auto watched = BeginWatch();
    Drain();

    ASSERT_EQ(watched.value().events_size(), events + 2);
    EXPECT_EQ(watched.value().events(events).kind(), v1::JOB_EVENT_KIND_WENT_BACK);
    ASSERT_EQ(watched.value().steps_size(), 2);
    for (const auto& step : watched.value().steps()) EXPECT_EQ(step.generation(), generation + 1);
  }
}

TEST_F(CommitQueueTest, AStalledDiskEndsNoLease) {
  store_->HoldWrites();
  BeginSet("k");
  store_->RunToSync(1);
  constexpr int kTicksInALease = 10;
  std::atomic<bool> stalled = true;
  auto ticks = std::async(std::launch::async, [&] {
    for (int tick = 0; stalled && tick < 2 * kTicksInALease; ++tick) {
      absl::SleepFor(absl::Milliseconds(1));
      coordinator_->Tick();
    }
  });
  EXPECT_EQ(ticks.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  stalled = false;
  Drain();
  ticks.get();
  EXPECT_EQ(Call(handlers::ListWorkers, {}).value().workers_size(), 2);
  EXPECT_EQ(Status("1").generation(), 1);
}

TEST_F(CommitQueueTest, AFailedGroupEndsTheProcessUnannouncedAndLeavesTheOldState) {
  // The process that dies runs this test from its start, and must use the first one's store.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  constexpr char kStoreVariable[] = "ZEROD_TEST_STORE";
  setenv(kStoreVariable, (dir_ / "db").c_str(), /*replace=*/0);
  coordinator_.reset();
  const auto fail_a_group = [&] {
    std::filesystem::remove_all(dir_.path());
    Serve(std::getenv(kStoreVariable));
    // A limit on the size of a file stands in for a full disk. Only the second group exceeds it.
    constexpr rlimit kLimit{100'000, 100'000};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &kLimit);
    store_->HoldWrites();
    BeginStep(2);
    store_->RunToSync(1);
    BeginStep(3);
    BeginSet(std::string(kLimit.rlim_cur, 'k'));
    const Reply<v1::CancelJobResponse> never = [](const auto&) { std::_Exit(2); };
    coordinator_->Call(handlers::CancelJob, Id("1"), never);
    Drain();
  };
  EXPECT_EXIT(fail_a_group(), testing::ExitedWithCode(1),
              testing::AllOf(HasSubstr("zerod-server: cannot write the job store"),
                             testing::Not(HasSubstr("CANCELLED"))));
  unsetenv(kStoreVariable);
  Restart();
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(Status("1").step_state().step(), 2);
}

}  // namespace
}  // namespace zerod
