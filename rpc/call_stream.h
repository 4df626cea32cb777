// Calls that are messages of a lasting stream, which costs gRPC half as much as a call each.

#ifndef ZEROD_RPC_CALL_STREAM_H_
#define ZEROD_RPC_CALL_STREAM_H_

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/support/client_callback.h"
#include "rpc/rpc.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {

// A stream carries one call at a time, so there are as many as have been needed at once. For one
// thread.
template <typename Request, typename Response>
class CallStreams {
 public:
  using Reactor = grpc::ClientBidiReactor<Request, Response>;
  using Method = void (v1::WorkerService::StubInterface::async_interface::*)(grpc::ClientContext*,
                                                                             Reactor*);
  // Called once, on one of gRPC's threads, perhaps after the streams are gone.
  using Done = std::function<void(const absl::StatusOr<Response>&)>;

  CallStreams(Connection connection, Method method)
      : connection_(std::move(connection)), method_(method) {}
  CallStreams(const CallStreams&) = delete;
  CallStreams& operator=(const CallStreams&) = delete;
  ~CallStreams() {
    for (const std::weak_ptr<Stream>& weak : streams_) {
      if (const std::shared_ptr<Stream> stream = weak.lock()) stream->context->TryCancel();
    }
  }

  void Call(Request request, Done done) {
    std::erase_if(streams_, [](const std::weak_ptr<Stream>& weak) { return weak.expired(); });
    for (const std::weak_ptr<Stream>& weak : streams_) {
      if (const std::shared_ptr<Stream> stream = weak.lock(); stream && stream->Take(request, done))
        return;
    }
    const auto stream = std::make_shared<Stream>();
    streams_.push_back(stream->self = stream);
    stream->context = connection_.NewContext();
    v1::WorkerService::Stub stub(connection_.channel());
    (stub.async()->*method_)(stream->context.get(), stream.get());
    stream->AddHold();  // For the writes, which come from outside its reactions.
    stream->Take(request, done);
    stream->StartRead(&stream->response);
    stream->StartCall();
  }

 private:
  struct Stream final : Reactor {
    // If it is free.
    bool Take(Request& next, Done& next_done) {
      const absl::MutexLock lock(mutex);
      if (broken || writes || done) return false;
      request = std::move(next);
      done = std::move(next_done);
      writes = true;
      this->StartWrite(&request);
      return true;
    }

    void OnWriteDone(bool /*ok*/) override {
      const absl::MutexLock lock(mutex);
      writes = false;
    }

    void OnReadDone(bool ok) override {
      Done answered;
      {
        const absl::MutexLock lock(mutex);
        broken = !ok;
        if (ok) answered = std::exchange(done, nullptr);
      }
      if (!ok) return this->RemoveHold();
      if (answered) answered(std::move(response));
      this->StartRead(&response);
    }

    void OnDone(const grpc::Status& status) override {
      const std::shared_ptr<Stream> last = std::move(self);
      if (done)
        done(status.ok() ? absl::UnavailableError("the stream has ended") : FromGrpc(status));
    }

    std::shared_ptr<Stream> self;  // Until gRPC is done with it.
    std::unique_ptr<grpc::ClientContext> context;
    Request request;
    Response response;
    absl::Mutex mutex;
    Done done;
    bool writes = false;
    bool broken = false;
  };

  const Connection connection_;
  const Method method_;
  std::vector<std::weak_ptr<Stream>> streams_;
};

// A host's calls.
struct BatchStreams {
  using Methods = v1::WorkerService::StubInterface::async_interface;

  explicit BatchStreams(const Connection& connection)
      : beats(connection, &Methods::BatchHeartbeats), reports(connection, &Methods::BatchReports) {}

  CallStreams<v1::BatchHeartbeatsRequest, v1::BatchHeartbeatsResponse> beats;
  CallStreams<v1::BatchReportsRequest, v1::BatchReportsResponse> reports;
};

}  // namespace zerod

#endif  // ZEROD_RPC_CALL_STREAM_H_
