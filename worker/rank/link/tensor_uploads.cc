#include "worker/rank/link/tensor_uploads.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "host/clock.h"

namespace zerod {
namespace {

constexpr size_t kMostAtOnce = 16;  // Each takes its tensor's room on the disk.
constexpr absl::Duration kLongestDrain = absl::Seconds(10);

absl::Status Send(TaskChannel& channel, const TensorCopy& copy) {
  v1::RelayChunkRequest first;
  v1::TensorInfo& info = *first.mutable_tensor();
  info.set_dtype("F32");
  info.mutable_shape()->Assign(copy.shape.begin(), copy.shape.end());
  info.set_step(copy.step);
  return channel.SendFile(copy.values.descriptor(), 0, std::move(first));
}

}  // namespace

TensorUploads::~TensorUploads() {
  for (const Upload& upload : uploads_) upload.channel->Cancel();
}

void TensorUploads::Start(uint64_t task_id, absl::StatusOr<TensorCopy> copy) {
  uploads_.remove_if([](const Upload& upload) {
    return upload.done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  if (copy.ok() && uploads_.size() >= kMostAtOnce) {
    copy = absl::ResourceExhaustedError(
        absl::StrCat("the job is already sending ", kMostAtOnce, " tensors: try again later"));
  }
  const auto channel = std::make_shared<TaskChannel>(connection_, task_id);
  auto send = [channel, held = std::move(copy)]() mutable {
    const absl::StatusOr<TensorCopy> sent = std::move(held);  // Its room is free once it is sent.
    channel->Finish(sent.ok() ? Send(*channel, *sent) : sent.status()).IgnoreError();
  };
  uploads_.push_back({channel, std::async(std::launch::async, std::move(send))});
}

void TensorUploads::Drain() {
  const absl::Duration deadline = SteadyNow() + kLongestDrain;
  for (const Upload& upload : uploads_) {
    upload.done.wait_for(absl::ToChronoMilliseconds(deadline - SteadyNow()));
  }
}

}  // namespace zerod
