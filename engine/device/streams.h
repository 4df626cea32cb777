// A device's queues of work, and the events that order them. On a CPU, work is done when it is
// given, so there is no event and every call here does nothing.

#ifndef ZEROD_ENGINE_DEVICE_STREAMS_H_
#define ZEROD_ENGINE_DEVICE_STREAMS_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include <cstdint>
#include <memory>
#include <source_location>
#include <vector>

namespace zerod {

enum class Stream {
  kCompute,  // The model and the update. It is the one that was current when the world was made.
  kGather,
  kReduce,
  kCopy,  // To and from host memory.
};

// A point in one stream's work. Null is long past.
using Event = std::shared_ptr<const c10::Event>;

class Streams {
 public:
  using Place = std::source_location;

  explicit Streams(at::Device device);
  virtual ~Streams() = default;

  // While the result lives, this thread's tensor operations and collectives go to `stream`.
  [[nodiscard]] c10::OptionalStreamGuard Use(Stream stream) const;
  // Throws if the caller has made another stream current in place of kCompute.
  void RequireCompute() const;

  // The end of what `stream` has been given so far. Any thread may ask.
  Event Record(Stream stream) const;
  // What `stream` is given from now on begins after `event`. The host goes on.
  void Await(Stream stream, const Event& event, Place place = Place::current());
  void AwaitOnHost(const Event& event, Place place = Place::current());
  // kCompute awaits all that the others have been given.
  void AwaitAll(Place place = Place::current());

  // Host memory that a stream can copy while the host goes on. Undefined on a CPU.
  virtual at::Tensor AllocatePinned(int64_t bytes);

 protected:
  // A test leaves out the waits of one place at a time, to show that each is needed.
  virtual bool LeavesOut(const Place& /*place*/) { return false; }

 private:
  const c10::Stream& Get(Stream stream) const { return streams_[static_cast<size_t>(stream)]; }

  std::vector<c10::Stream> streams_;  // Empty on a CPU.
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_DEVICE_STREAMS_H_
