#include "engine/device/streams.h"

#include <optional>

#include "engine/check.h"
#include "engine/device/device.h"
#include "engine/torch_compat/streams.h"

namespace zerod {

Streams::Streams(at::Device device) {
  if (device.is_cpu()) return;
  // The others' kernels are short, and peers wait for them, so they go ahead of the model's.
  streams_ = {CurrentStream(device), HighPriorityStream(device), HighPriorityStream(device),
              HighPriorityStream(device)};
}

c10::OptionalStreamGuard Streams::Use(Stream stream) const {
  return c10::OptionalStreamGuard(streams_.empty() ? std::nullopt : std::optional(Get(stream)));
}

void Streams::RequireCompute() const {
  if (streams_.empty()) return;
  const c10::Stream& compute = Get(Stream::kCompute);
  const c10::Stream current = CurrentStream(compute.device());
  ZEROD_REQUIRE(current == compute, "an engine runs on the stream that was current when its World ",
                "was made, which is ", compute, ", but it was called on ", current);
}

Event Streams::Record(Stream stream) const {
  if (streams_.empty()) return nullptr;
  auto event = std::make_shared<c10::Event>(Get(stream).device_type());
  event->record(Get(stream));
  return event;
}

void Streams::Await(Stream stream, const Event& event, Place place) {
  if (event && !LeavesOut(place)) event->block(Get(stream));
}

void Streams::AwaitOnHost(const Event& event, Place place) {
  if (event && !LeavesOut(place)) event->synchronize();
}

void Streams::AwaitAll(Place place) {
  for (const Stream other : {Stream::kGather, Stream::kReduce, Stream::kCopy}) {
    Await(Stream::kCompute, Record(other), place);
  }
}

at::Tensor Streams::AllocatePinned(int64_t bytes) {
  if (streams_.empty()) return {};
  return zerod::AllocatePinned(bytes, Get(Stream::kCompute).device());
}

}  // namespace zerod
