#include "client/client.h"

#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "core/status_macros.h"
#include "proto/rpc.h"
#include "zerod/v1/control.grpc.pb.h"

namespace zerod {
namespace {

constexpr absl::Duration kCallTimeout = absl::Minutes(1);

class GrpcClient final : public Client {
 public:
  explicit GrpcClient(Connection connection)
      : connection_(std::move(connection)),
        stub_(v1::ControlService::NewStub(connection_.channel())) {}

  absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request) override {
    v1::SubmitJobResponse response;
    ZEROD_RETURN_IF_ERROR(FromGrpc(stub_->SubmitJob(NewCall().get(), request, &response)));
    return response.job();
  }

  absl::StatusOr<v1::Job> Get(std::string_view job_id) override {
    v1::GetJobRequest request;
    request.set_job_id(job_id);
    v1::GetJobResponse response;
    ZEROD_RETURN_IF_ERROR(FromGrpc(stub_->GetJob(NewCall().get(), request, &response)));
    return response.job();
  }

  absl::StatusOr<v1::JobStatus> Save(std::string_view job_id) override {
    v1::SaveJobRequest request;
    request.set_job_id(job_id);
    v1::SaveJobResponse response;
    ZEROD_RETURN_IF_ERROR(FromGrpc(stub_->SaveJob(NewCall().get(), request, &response)));
    return response.status();
  }

  absl::StatusOr<v1::JobStatus> Resize(std::string_view job_id, int workers) override {
    v1::ResizeJobRequest request;
    request.set_job_id(job_id);
    request.set_workers(workers);
    v1::ResizeJobResponse response;
    ZEROD_RETURN_IF_ERROR(FromGrpc(stub_->ResizeJob(NewCall().get(), request, &response)));
    return response.status();
  }

  absl::StatusOr<v1::JobStatus> Pause(std::string_view job_id) override {
    v1::PauseJobRequest request;
    request.set_job_id(job_id);
    v1::PauseJobResponse response;
    ZEROD_RETURN_IF_ERROR(FromGrpc(stub_->PauseJob(NewCall().get(), request, &response)));
    return response.status();
  }

  absl::StatusOr<v1::JobStatus> Watch(const Place& place, const Watcher& watcher) override {
    v1::WatchJobRequest request;
    request.set_job_id(place.job_id);
    request.set_after_step(place.after_step);
    request.set_after_event(place.after_event);
    const std::shared_ptr<grpc::ClientContext> call = NewCall(absl::InfiniteDuration());
    const auto stream = stub_->WatchJob(call.get(), request);
    v1::JobStatus last;
    absl::Status status;
    for (v1::WatchJobResponse news; stream->Read(&news);) {
      if (!status.ok()) continue;
      if (news.has_status()) last = news.status();
      status = watcher(news);
      if (!status.ok()) call->TryCancel();
    }
    status.Update(FromGrpc(stream->Finish()));
    if (!status.ok()) return status;
    return last;
  }

  void Interrupt() override {
    const absl::MutexLock lock(mutex_);
    interrupted_ = true;
    for (const std::weak_ptr<grpc::ClientContext>& call : calls_) {
      if (const std::shared_ptr<grpc::ClientContext> live = call.lock()) live->TryCancel();
    }
  }

 private:
  std::shared_ptr<grpc::ClientContext> NewCall(absl::Duration timeout = kCallTimeout) {
    std::shared_ptr<grpc::ClientContext> call = connection_.NewContext(timeout);
    const absl::MutexLock lock(mutex_);
    if (interrupted_) call->TryCancel();
    std::erase_if(calls_, [](const auto& earlier) { return earlier.expired(); });
    calls_.push_back(call);
    return call;
  }

  const Connection connection_;
  const std::unique_ptr<v1::ControlService::Stub> stub_;
  absl::Mutex mutex_;
  bool interrupted_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::weak_ptr<grpc::ClientContext>> calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const Endpoint& coordinator) {
  ZEROD_ASSIGN_OR_RETURN(Connection connection, Connection::Open(coordinator));
  return std::make_unique<GrpcClient>(std::move(connection));
}

}  // namespace zerod
