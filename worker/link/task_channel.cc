#include "worker/link/task_channel.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "rpc/conventions.h"

namespace zerod {

TaskChannel::TaskChannel(Connection connection, uint64_t task_id)
    : connection_(std::move(connection)), task_id_(task_id) {}

template <typename Attempt>
absl::Status TaskChannel::Repeat(const Attempt& send) {
  while (true) {
    const std::shared_ptr<grpc::ClientContext> call = connection_.NewContext();
    {
      const absl::MutexLock lock(mutex_);
      if (cancelled_) return absl::CancelledError("the task was given up");
      call_ = call;
    }
    absl::Status status = FromGrpc(send(call.get()));
    if (!absl::IsUnavailable(status)) return status;
    absl::SleepFor(kRetryPause);
  }
}

void TaskChannel::Tell(std::string_view line) {
  v1::RelayChunkRequest request;
  request.set_task_id(task_id_);
  request.set_data(line.substr(0, kLongestMessage));
  v1::RelayChunkResponse response;
  v1::WorkerService::Stub(connection_.channel())
      .RelayChunk(connection_.NewContext(absl::Seconds(2)).get(), request, &response);
}

absl::Status TaskChannel::SendFile(int file, int64_t offset, v1::RelayChunkRequest first) {
  struct stat info{};
  if (fstat(file, &info) != 0) return absl::ErrnoToStatus(errno, "cannot read the file");
  const auto read = [file](int64_t at, std::span<char> out) {
    const ssize_t size = TEMP_FAILURE_RETRY(pread(file, out.data(), out.size(), at));
    if (size < 0) return absl::ErrnoToStatus(errno, "cannot read the file");
    return size == std::ssize(out) ? absl::OkStatus()
                                   : absl::AbortedError("the file shrank while it was read");
  };
  return Send(info.st_size, offset, read, std::move(first));
}

absl::Status TaskChannel::Send(int64_t end, int64_t offset,
                               absl::FunctionRef<absl::Status(int64_t, std::span<char>)> read,
                               v1::RelayChunkRequest first) {
  offset = std::clamp<int64_t>(offset < 0 ? end + offset : offset, 0, end);
  v1::RelayChunkRequest chunk = std::move(first);
  for (int64_t number = 0; number == 0 || offset < end; ++number, chunk.Clear()) {
    std::string& data = *chunk.mutable_data();
    data.resize(std::min<int64_t>(end - offset, kMaxChunkBytes));
    ZEROD_RETURN_IF_ERROR(read(offset, data));
    chunk.set_task_id(task_id_);
    chunk.set_number(number);
    chunk.set_offset(offset);
    v1::RelayChunkResponse response;
    ZEROD_RETURN_IF_ERROR(Repeat([&](grpc::ClientContext* call) {
      return v1::WorkerService::Stub(connection_.channel()).RelayChunk(call, chunk, &response);
    }));
    offset += std::ssize(data);
  }
  return absl::OkStatus();
}

absl::Status TaskChannel::Finish(const absl::Status& outcome, v1::FinishTaskRequest result) {
  result.set_task_id(task_id_);
  result.set_code(outcome.raw_code());
  result.set_message(outcome.message().substr(0, kLongestMessage));
  v1::FinishTaskResponse response;
  return Repeat([&](grpc::ClientContext* call) {
    return v1::WorkerService::Stub(connection_.channel()).FinishTask(call, result, &response);
  });
}

void TaskChannel::Cancel() {
  const absl::MutexLock lock(mutex_);
  cancelled_ = true;
  if (call_) call_->TryCancel();
}

}  // namespace zerod
