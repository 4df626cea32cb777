// Owners, priorities, names, deletion and backups.

#include <gmock/gmock.h>

#include <filesystem>
#include <string>
#include <vector>

#include "rpc/tokens.h"
#include "tests/server/cluster_fixture.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class TeamTest : public ClusterFixture {
 protected:
  static Visit As(const std::string& user, Need need = Need::kOwner) {
    return {{Role::kOperator, user}, need};
  }

  absl::StatusOr<v1::Job> SubmitAs(const std::string& user, const v1::SubmitJobRequest& request) {
    ZEROD_ASSIGN_OR_RETURN(
        const auto response,
        coordinator_->CallAndWait(handlers::SubmitJob, request, As(user, Need::kOperator)));
    return response.job();
  }
  std::string Add(const std::string& user, const std::string& name = "", int priority = 0,
                  int least = 1, int most = 1) {
    v1::SubmitJobRequest request = WithSpec(least, most);
    request.set_name(name);
    request.set_priority(priority);
    return SubmitAs(user, request).value().id();
  }
  void Cancel(const std::string& id) { ASSERT_TRUE(Call(handlers::CancelJob, Id(id)).ok()); }
  absl::Status Delete(const std::string& id) { return Call(handlers::DeleteJob, Id(id)).status(); }

  std::vector<std::string> List(const std::string& filter = "") {
    std::vector<std::string> ids;
    v1::ListJobsRequest request = Text("page_size: 2 ", filter);
    do {
      const v1::ListJobsResponse page = Call(handlers::ListJobs, request).value();
      for (const v1::Job& job : page.jobs()) ids.push_back(job.id());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return ids;
  }

  // Those that name a user.
  std::vector<std::string> Actions(const std::string& id) {
    std::vector<std::string> lines;
    const std::vector<v1::JobEvent> events = coordinator_->store().ReadEvents(id, 0, 100).value();
    for (const v1::JobEvent& event : events) {
      if (event.user().empty()) continue;
      lines.push_back(event.user() + ": " +
                      (event.message().empty() ? KindWord(event.kind()) : event.message()));
    }
    return lines;
  }

  std::vector<v1::StoredValue> Stored() {
    return coordinator_->store().TakeSnapshot()(1 << 30).value();
  }

  void Open(const std::filesystem::path& store) {
    coordinator_.reset();
    std::filesystem::remove_all(dir_ / "db");
    std::filesystem::copy(store, dir_ / "db");
    Restart();
  }
};

TEST_F(TeamTest, AnUrgentJobShrinksAndThenPausesAnotherWhichLosesNoStepAndGoesOnByItself) {
  for (const char* name : {"a", "b"}) Join(name);
  Add("ann", "", 0, 1, 2);
  Step("1");
  Add("bob", "", 1);
  Step("1");
  EXPECT_EQ(Status("1").members_size(), 1);
  Add("cy", "", 1);
  EXPECT_TRUE(Step("1").orders().save());
  EXPECT_EQ(Status("1").state(), v1::JOB_STATE_QUEUED);
  EXPECT_THAT(Status("1").reason(), HasSubstr("taken by jobs 2, 3"));
  Restart();
  for (const char* name : {"a", "b"}) Join(name);
  Cancel("3");
  EXPECT_EQ(Step("1").decision().next().step(), 4);
  EXPECT_EQ(Status("1").repeated_steps() + Status("1").recoveries(), 0);
  EXPECT_THAT(Actions("1"),
              ElementsAre("ann: Submitted", "bob: Gave 1 worker to job 2, which is more urgent",
                          "cy: Gave all its workers to job 3, which is more urgent"));
}

TEST_F(TeamTest, AJobBehindALongQueueOfAnotherUsersIsNext) {
  Join("a");
  for (int i = 0; i < 30; ++i) Add("ann");
  const std::string late = Add("bob");
  EXPECT_THAT(Status("30").reason(), HasSubstr("waiting for its turn"));
  coordinator_->Tick();
  Cancel("1");
  EXPECT_EQ(Status(late).state(), v1::JOB_STATE_RUNNING);
  Cancel(late);
  for (int job = 2; job <= 30; ++job) {
    ASSERT_EQ(Status(absl::StrCat(job)).state(), v1::JOB_STATE_RUNNING) << job;
    Cancel(absl::StrCat(job));
  }
}

TEST_F(TeamTest, AJobBehindManyThatFitNoWorkerStartsWhenItsKindJoins) {
  for (int i = 0; i < 30; ++i) Add("ann");
  Join("a", "read_roots: '/' roots: '/out/30'");
  EXPECT_EQ(Status("30").state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(SubmitAs("ann", WithSpec(1, 1)).value().status().obstacle(),
            "no connected worker can run it: a has no --root that holds /out/31");
}

TEST_F(TeamTest, EachActionIsInTheTimelineWithItsUser) {
  Join("a");
  Add("ann");
  Step("1");
  const Visit boss{{Role::kAdministrator, "boss"}, Need::kOwner};
  ASSERT_TRUE(coordinator_->CallAndWait(handlers::SaveJob, Id("1"), As("ann")).ok());
  ASSERT_TRUE(coordinator_->CallAndWait(handlers::PauseJob, Id("1"), boss).ok());
  ASSERT_TRUE(coordinator_->CallAndWait(handlers::ResumeJob, Id("1"), As("ann")).ok());
  ASSERT_TRUE(
      coordinator_->CallAndWait(handlers::SetLearningRate, Text("job_id: '1' lr: 1"), As("ann"))
          .ok());
  ASSERT_TRUE(coordinator_->CallAndWait(handlers::DrainWorker, Text("name: 'a'"), boss).ok());
  ASSERT_TRUE(coordinator_->CallAndWait(handlers::CancelJob, Id("1"), boss).ok());
  EXPECT_THAT(Actions("1"), ElementsAre("ann: Submitted", "ann: Asked for a checkpoint",
                                        "boss: Asked to pause", "ann: Withdrew the pause",
                                        "ann: lr 1", "boss: Drained a", "boss: cancelled"));
}

TEST_F(TeamTest, NoJobNamesAPathInAnotherUsersFolder) {
  Add("ann");
  for (const char* when : {"while it waits", "after its end"}) {
    for (const char* paths :
         {"model: '/out/1/model' out_dir: '/b'", "model: 'm' out_dir: '/out/x/../1/in'",
          "model: 'm' out_dir: '/out'",
          "model: 'm' out_dir: '/b' from_checkpoint: '/out/1/checkpoints/step-1'",
          "model: 'm' out_dir: '/b' flags: '--adapter=/out/1/adapter'",
          "model: 'm' out_dir: '/b' flags: '--chat-template=/out/1/model/chat_template.jinja'",
          "model: 'm' out_dir: '/b' flags: ['--adapter', '/out/1/adapter']"}) {
      EXPECT_TRUE(FailsWith(
          SubmitAs("bob", Text("request_id: 'r' request { data: '/d' ", paths, " }")).status(),
          "belongs to ann", StatusCode::kPermissionDenied))
          << paths << " " << when;
    }
    Cancel("1");
    Restart();
  }
  EXPECT_TRUE(
      SubmitAs("bob",
               Text("request_id: 'r' request { model: 'm' data: '/out' out_dir: '/out/10' }"))
          .ok());
  EXPECT_TRUE(
      SubmitAs("ann", Text("request_id: 's' request { model: 'm' data: '/d' out_dir: '/out/1' }"))
          .ok());
}

TEST_F(TeamTest, NoCallerOutranksTheHighestPriority) {
  for (const int priority : {1000, -1000}) Add("ann", "", priority);
  v1::SubmitJobRequest request = WithSpec(1, 1);
  for (const int priority : {1001, -1001}) {
    request.set_priority(priority);
    EXPECT_TRUE(
        FailsWith(SubmitAs("bob", request).status(), "priority must be from -1000 to 1000"));
  }
}

TEST_F(TeamTest, ARemovedUsersWatchEnds) {
  const std::string token =
      Call(handlers::AddUser, Text("name: 'ann' role: USER_ROLE_VIEWER")).value().token();
  Restart();
  Submit(1, 1);
  const auto watch = coordinator_->Open(
      handlers::WatchJob, Id("1"), {{.role = Role::kStranger, .token_hash = HashOfToken(token)}});
  EXPECT_EQ(Read(watch).status(), absl::OkStatus());
  const auto next = Read(watch);
  ASSERT_TRUE(Call(handlers::RemoveUser, Text("name: 'ann'")).ok());
  Cancel("1");
  EXPECT_TRUE(absl::IsUnauthenticated(next.status()));
  for (const char* name : {"", "a b", "operator", "é"})
    EXPECT_TRUE(FailsWith(
        Call(handlers::AddUser, Text("role: USER_ROLE_VIEWER name: '", name, "'")).status(),
        "name"))
        << name;
}

TEST_F(TeamTest, ListsAndNamesFindJobsInMemoryAndInTheStoreAlike) {
  for (const char* user : {"ann", "bob", "ann", "bob", "ann"}) Add(user, "run");
  const auto named = [&](const char* user) {
    const auto found =
        coordinator_->CallAndWait(handlers::GetJob, Id("run"), As(user, Need::kViewer));
    return found.ok() ? found->job().id() : std::string(found.status().message());
  };
  EXPECT_EQ(named("bob"), "jobs 2 and 4 are both named 'run': give an id");
  for (const char* id : {"2", "3", "4", "5"}) Cancel(id);
  for (int round = 0; round < 3; ++round) {
    EXPECT_THAT(List(), ElementsAre("5", "4", "3", "2", "1"));
    EXPECT_THAT(List("owner: 'ann'"), ElementsAre("5", "3", "1"));
    EXPECT_THAT(List("owner: 'ann' state: JOB_STATE_CANCELLED"), ElementsAre("5", "3"));
    EXPECT_THAT(List("state: JOB_STATE_QUEUED"), ElementsAre("1"));
    EXPECT_THAT(List("state: JOB_STATE_FAILED"), IsEmpty());
    EXPECT_THAT((std::vector{named("ann"), named("bob"), named("cy")}), ElementsAre("1", "4", "1"));
    round == 0 ? coordinator_->Tick() : Restart();
  }
  EXPECT_EQ(coordinator_->store().ReadOpenJobs().value().size(), 1);
  EXPECT_TRUE(absl::IsNotFound(Call(handlers::GetJob, Id("03")).status()));
}

TEST_F(TeamTest, ADeletedJobLeavesNothingBehindAndItsIdIsNotUsedAgain) {
  Join("a");
  v1::SubmitJobRequest request = WithSpec(1, 1);
  request.set_name("run");
  ASSERT_TRUE(SubmitAs("ann", request).ok());
  StepAndSave("1");
  EXPECT_TRUE(FailsWith(Delete("1"), "cancel it first", StatusCode::kFailedPrecondition));
  Cancel("1");
  Restart();
  EXPECT_EQ(SubmitAs("ann", request).value().id(), "1");
  EXPECT_TRUE(absl::IsAlreadyExists(SubmitAs("bob", request).status()));
  const auto watch = coordinator_->Open(handlers::WatchJob, Id("1"));
  EXPECT_EQ(Delete("run"), absl::OkStatus());
  coordinator_->Tick();
  EXPECT_TRUE(FailsWith(Read(watch).status(), "was deleted", StatusCode::kNotFound));
  EXPECT_TRUE(absl::IsNotFound(Delete("1")));
  EXPECT_THAT(List(), IsEmpty());
  EXPECT_THAT(Stored(), ElementsAre(testing::Property(&v1::StoredValue::key, "sequence")));
  Restart();
  EXPECT_EQ(SubmitAs("bob", request).value().id(), "2");
}

TEST_F(TeamTest, FilesThatALaterJobHasOrNeedsAreNotDeleted) {
  Join("a");
  v1::SubmitJobRequest request = WithSpec(1, 1);
  Cancel(SubmitAs("ann", request).value().id());
  const auto purge = [&] {
    return Call(handlers::DeleteJob, Text("job_id: '1' files: true")).status();
  };
  ASSERT_TRUE(
      SubmitAs("ann",
               Text("request_id: 'r' request { model: '/out/1/model' data: '/d' out_dir: '/b' }"))
          .ok());
  EXPECT_TRUE(FailsWith(purge(), "job 2 has not ended and reads", StatusCode::kFailedPrecondition));
  Cancel("2");
  request.set_request_id("again");
  ASSERT_TRUE(SubmitAs("ann", request).ok());
  EXPECT_TRUE(
      FailsWith(purge(), "job 3 has not ended and writes", StatusCode::kFailedPrecondition));
  Cancel("3");
  EXPECT_TRUE(FailsWith(purge(), "the later job 3", StatusCode::kFailedPrecondition));
}

TEST_F(TeamTest, EndedJobsStayForAsLongAsTheRuleSays) {
  for (int i = 0; i < 3; ++i) Add("ann");
  for (const char* id : {"1", "3"}) Cancel(id);
  Restart(kDefaultMaxQueue, absl::Hours(1));
  coordinator_->Tick();
  EXPECT_THAT(List(), ElementsAre("3", "2", "1"));
  Restart(kDefaultMaxQueue, absl::Milliseconds(1));
  TickUntil([&] { return List().size() == 1; });
  EXPECT_THAT(List(), ElementsAre("2"));
}

TEST_F(TeamTest, TheJobsOfAStoreOfFormat2BelongToTheAdministrators) {
  const v1::Job stored =
      JobStore::Open(SourcePath("tests/fixtures/job_store_v2"), JobStore::Mode::kReadOnly)
          .value()
          ->ReadJobs()
          .value()
          .at(0);
  Open(SourcePath("tests/fixtures/job_store_v2"));
  Restart();
  EXPECT_THAT(List("state: JOB_STATE_CANCELLED"), ElementsAre("1"));
  EXPECT_EQ(coordinator_->store().ReadJob("1").value().DebugString(), stored.DebugString());
  v1::SubmitJobRequest again;
  again.set_request_id(stored.request_id());
  again.set_name(stored.name());
  *again.mutable_request() = stored.request();
  const Visit old_operator{{Role::kAdministrator, "operator"}, Need::kOperator};
  EXPECT_EQ(coordinator_->CallAndWait(handlers::SubmitJob, again, old_operator).value().job().id(),
            "1");
  EXPECT_TRUE(FailsWith(coordinator_->CallAndWait(handlers::CancelJob, Id("1"), As("ann")).status(),
                        "belongs to the administrators", StatusCode::kPermissionDenied));
}

// The fixture has the operator ann, her cancelled job "first", a deleted job, and a queued one.
TEST_F(TeamTest, AStoreOfFormat3IsServed) {
  Open(SourcePath("tests/fixtures/job_store_v3"));
  EXPECT_EQ(Call(handlers::ListUsers, {}).value().users(0).name(), "ann");
  EXPECT_THAT(List("owner: 'ann'"), ElementsAre("3", "1"));
  EXPECT_EQ(Job("first").id(), "1");
  EXPECT_EQ(Status("3").priority(), 5);
  EXPECT_THAT(Actions("1"), ElementsAre("ann: Submitted", "ann: cancelled"));
  EXPECT_EQ(Submit(1, 1), "4");
}

TEST(OutboxTest, AJobsReplyDoesNotWaitForAllOfAnothers) {
  std::string sent;
  {
    Outbox::Replies replies;
    for (const char lane : std::string("aaaaaaaab"))
      replies.emplace_back(std::string(1, lane), [&sent, lane] { sent += lane; });
    Outbox().Post(std::move(replies), nullptr);
  }
  EXPECT_EQ(sent, "abaaaaaaa");
}

}  // namespace
}  // namespace zerod
