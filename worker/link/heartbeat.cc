#include "worker/link/heartbeat.h"

#include <utility>

namespace zerod {

Heartbeat::Heartbeat(Connection connection, v1::HeartbeatRequest request, absl::Duration interval,
                     BatcherLink batcher, std::function<void()> on_aborted)
    : connection_(std::move(connection)),
      request_(std::move(request)),
      interval_(interval),
      batcher_(std::move(batcher)),
      on_aborted_(std::move(on_aborted)),
      thread_(&Heartbeat::Run, this) {}

Heartbeat::~Heartbeat() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    if (call_) call_->TryCancel();
  }
  thread_.join();
}

void Heartbeat::Amend(std::function<void(v1::HeartbeatRequest&)> amend) {
  const absl::MutexLock lock(mutex_);
  amend_ = std::move(amend);
}

void Heartbeat::Run() {
  while (true) {
    std::shared_ptr<grpc::ClientContext> call;
    {
      const absl::MutexLock lock(mutex_);
      if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), interval_)) return;
      call = call_ = connection_.NewContext(5 * interval_);
      if (amend_) amend_(request_);
    }
    if (batcher_.Send(request_)) continue;
    // What any other error means, the process learns from its other calls.
    v1::HeartbeatResponse response;
    const grpc::Status status =
        v1::WorkerService::Stub(connection_.channel()).Heartbeat(call.get(), request_, &response);
    if (status.error_code() == grpc::StatusCode::ABORTED && on_aborted_) on_aborted_();
  }
}

}  // namespace zerod
