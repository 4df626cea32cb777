#ifndef ZEROD_TESTS_RECOVERY_STEP_GATE_H_
#define ZEROD_TESTS_RECOVERY_STEP_GATE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rpc/rpc.h"
#include "tests/support/process.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {

// Stands between the ranks and their coordinator, and keeps a job in a chosen step on a machine of
// any speed. It answers that step's reports as a coordinator that is down would, so the ranks
// repeat them. All else passes, heartbeats too.
class StepGate final : public v1::WorkerService::Service {
 public:
  // `find` gives the coordinator, once there is one.
  explicit StepGate(std::function<std::optional<Endpoint>()> find) : find_(std::move(find)) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(this).BuildAndStart();
  }
  ~StepGate() override { server_->Shutdown(std::chrono::system_clock::now()); }

  std::string address() const { return absl::StrCat("127.0.0.1:", port_); }

  void CloseAt(int64_t step) {
    const absl::MutexLock lock(mutex_);
    closed_at_ = step;
    reached_ = false;
  }
  // The same for the reports of that step's replica, which then never becomes whole.
  void CloseAtReplicaOf(int64_t step) { CloseAt(-step); }
  void Open() { CloseAt(0); }

  // Returns once a rank has reported that step.
  void AwaitRank() {
    const absl::MutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&reached_), kProcessDeadline)) return;
    throw std::runtime_error(absl::StrCat("no rank got to step ", closed_at_));
  }

 private:
  using Stub = v1::WorkerService::Stub;

  static grpc::Status Down() { return {grpc::StatusCode::UNAVAILABLE, "the gate is closed"}; }

  template <typename Request, typename Response>
  grpc::Status Pass(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                    const grpc::ServerContext& from, const Request& request, Response* response) {
    const std::optional<Endpoint> coordinator = find_();
    if (!coordinator) return Down();
    const auto context = grpc::ClientContext::FromServerContext(from);
    context->AddMetadata("authorization", "Bearer " + coordinator->token);
    Stub stub(Connection::Open(*coordinator).value().channel());
    return (stub.*method)(context.get(), request, response);
  }

  bool Holds(int64_t point) {
    const absl::MutexLock lock(mutex_);
    reached_ = reached_ || point == closed_at_;
    return point == closed_at_;
  }

  grpc::Status ReportStep(grpc::ServerContext* from, const v1::ReportStepRequest* request,
                          v1::ReportStepResponse* response) override {
    return Holds(request->report().step()) ? Down()
                                           : Pass(&Stub::ReportStep, *from, *request, response);
  }

  grpc::Status ReportReplica(grpc::ServerContext* from, const v1::ReportReplicaRequest* request,
                             v1::ReportReplicaResponse* response) override {
    return Holds(-request->step()) ? Down() : Pass(&Stub::ReportReplica, *from, *request, response);
  }

#define ZEROD_PASS(Name)                                                         \
  grpc::Status Name(grpc::ServerContext* from, const v1::Name##Request* request, \
                    v1::Name##Response* response) override {                     \
    return Pass(&Stub::Name, *from, *request, response);                         \
  }
  ZEROD_PASS(Heartbeat)
  ZEROD_PASS(JoinGeneration)
  ZEROD_PASS(StoreSet)
  ZEROD_PASS(StoreGet)
  ZEROD_PASS(CommitCheckpoint)
  ZEROD_PASS(ReportSaveFailure)
  ZEROD_PASS(ListNeededCheckpoints)
  ZEROD_PASS(LeaveGeneration)
  ZEROD_PASS(FinishRank)
  ZEROD_PASS(FailRank)
#undef ZEROD_PASS

  const std::function<std::optional<Endpoint>()> find_;
  absl::Mutex mutex_;
  int64_t closed_at_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reached_ ABSL_GUARDED_BY(mutex_) = false;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_RECOVERY_STEP_GATE_H_
