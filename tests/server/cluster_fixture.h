// A coordinator with its real store and no gRPC. A call's whole effect is durable on its return.

#ifndef ZEROD_TESTS_SERVER_CLUSTER_FIXTURE_H_
#define ZEROD_TESTS_SERVER_CLUSTER_FIXTURE_H_

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/text_format.h"
#include "server/coordinator.h"
#include "server/handlers.h"
#include "tests/server/sample_job.h"
#include "tests/support/temp_dir.h"

namespace zerod {

// Becomes whichever message it is passed as.
struct Text {
  template <typename... Parts>
  explicit Text(const Parts&... parts) : text(absl::StrCat(parts...)) {}

  template <typename Message>
    requires std::is_base_of_v<google::protobuf::Message, Message>
  operator Message() const {  // NOLINT(google-explicit-constructor)
    Message message;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
    return message;
  }

  std::string text;
};

// The answer to a call that may wait.
template <typename Response>
class Answer {
 public:
  Reply<Response> reply() const {
    return [slot = slot_](absl::StatusOr<Response> answer) {
      EXPECT_FALSE(slot->has_value()) << "answered twice";
      *slot = std::move(answer);
    };
  }
  bool came() const { return slot_->has_value(); }
  absl::Status status() const { return slot_->value().status(); }
  const Response& value() const { return slot_->value().value(); }

 private:
  std::shared_ptr<std::optional<absl::StatusOr<Response>>> slot_ =
      std::make_shared<std::optional<absl::StatusOr<Response>>>();
};

class ClusterFixture : public testing::Test {
 protected:
  struct Worker {
    Stream<v1::RegisterWorkerResponse> stream;
    Answer<v1::RegisterWorkerResponse> next;
    v1::RegisterWorkerResponse latest;
    absl::Status end;
  };

  ClusterFixture() { Restart(); }

  void Restart(int max_queue = kDefaultMaxQueue,
               absl::Duration keep_ended = absl::InfiniteDuration()) {
    workers_.clear();
    coordinator_.reset();
    coordinator_ =
        Coordinator::Create(JobStore::Open(dir_ / "db", JobStore::Mode::kReadWrite).value(),
                            {Lease{absl::Milliseconds(10)}, max_queue, keep_ended})
            .value();
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(absl::StatusOr<Response> (*handler)(Cluster&, const Request&),
                                const std::type_identity_t<Request>& request) {
    return coordinator_->CallAndWait(handler, request);
  }

  template <typename Request, typename Response>
  Answer<Response> Call(absl::Status (*handler)(Cluster&, const Request&, Reply<Response>),
                        const std::type_identity_t<Request>& request) {
    Answer<Response> answer;
    coordinator_->Call(handler, request, answer.reply());
    coordinator_->Flush();
    return answer;
  }

  template <typename Response>
  Answer<Response> Read(const Stream<Response>& stream) {
    Answer<Response> answer;
    stream.next(answer.reply());
    coordinator_->Flush();
    return answer;
  }

  void Join(const std::string& name, const std::string& info = "") {
    const Text request("worker { name: '", name, "' } info { ", info, " }");
    Worker& worker = workers_[name] = {coordinator_->Open(handlers::RegisterWorker, request)};
    worker.next = Read(worker.stream);
    EXPECT_EQ(worker.next.status(), absl::OkStatus());
  }

  void Lose(const std::string& name) {
    workers_.at(name).stream.close();
    workers_.erase(name);
    coordinator_->Flush();
  }

  // What the worker was last told.
  const v1::RegisterWorkerResponse& Instructions(const std::string& name) {
    Worker& worker = workers_.at(name);
    while (worker.end.ok() && worker.next.came()) {
      worker.end = worker.next.status();
      if (!worker.end.ok()) break;
      worker.latest = worker.next.value();
      worker.next = Read(worker.stream);
    }
    return worker.latest;
  }

  // The workers keep their leases. Nothing here ticks otherwise.
  void TickUntil(const std::function<bool()>& done) {
    for (int tick = 0; !done(); ++tick) {
      ASSERT_LT(tick, 1000);
      for (const auto& [name, worker] : workers_) {
        Call(handlers::Heartbeat, Text("worker { name: '", name, "' }")).IgnoreError();
      }
      absl::SleepFor(absl::Milliseconds(2));
      coordinator_->Tick();
    }
  }

  v1::SubmitJobRequest WithSpec(int least, int greatest) {
    v1::SubmitJobRequest request;
    request.set_request_id(absl::StrCat("request ", ++requests_));
    v1::JobSpec& spec = *request.mutable_spec() = SampleSpec(100);
    spec.set_out_dir(absl::StrCat("/out/", requests_));
    spec.set_min_workers(least);
    spec.set_workers(greatest);
    return request;
  }

  std::string Submit(int least, int greatest) {
    return Call(handlers::SubmitJob, WithSpec(least, greatest)).value().job().id();
  }

  v1::Job Job(const std::string& id) { return Call(handlers::GetJob, Id(id)).value().job(); }
  v1::JobStatus Status(const std::string& id) { return Job(id).status(); }
  static Text Id(const std::string& id) { return Text("job_id: '", id, "'"); }

  std::string Rank(const std::string& id, int rank) {
    return absl::StrCat("rank { job_id: '", id, "' generation: ", Status(id).generation(),
                        " rank: ", rank, " } ");
  }

  // The job's ranks take a step and follow its instructions.
  v1::ReportStepResponse Step(const std::string& id) {
    const v1::Job job = Job(id);
    const int world = job.status().members_size();
    const int64_t step = job.status().step_state().step() + 1;
    std::vector<Answer<v1::ReportStepResponse>> answers(world);
    for (int rank = 0; rank < world; ++rank) {
      StepReport report{.step = step, .tokens = 10};
      for (int i = rank; i < 2; i += world) report.losses.push_back({i, static_cast<double>(step)});
      v1::ReportStepRequest request =
          Text(Rank(id, rank), "usage { memory_bytes: ", 100 + rank, " }");
      *request.mutable_report() = ToProto(report);
      answers[rank] = Call(handlers::ReportStep, request);
    }
    for (const auto& answer : answers) EXPECT_EQ(answer.status(), absl::OkStatus());
    const v1::StepOrders& instructions = answers.at(0).value().orders();
    if (instructions.save()) {
      EXPECT_TRUE(Call(handlers::CommitCheckpoint,
                       Text(Rank(id, 0), "step: ", step, " path: '", job.spec().out_dir(),
                            "/checkpoints/step-", step, "'"))
                      .ok());
    }
    if (instructions.stop()) {
      std::vector<Answer<v1::LeaveGenerationResponse>> left(world);
      for (int rank = 0; rank < world; ++rank) {
        left[rank] = Call(handlers::LeaveGeneration, Text(Rank(id, rank), "step: ", step));
      }
      for (const auto& answer : left) EXPECT_TRUE(absl::IsAborted(answer.status()));
    }
    return answers[0].value();
  }

  void StepAndSave(const std::string& id) {
    ASSERT_TRUE(Call(handlers::SaveJob, Id(id)).ok());
    Step(id);
  }

  const TempDir dir_;
  std::unique_ptr<Coordinator> coordinator_;
  std::map<std::string, Worker> workers_;
  int requests_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_SERVER_CLUSTER_FIXTURE_H_
