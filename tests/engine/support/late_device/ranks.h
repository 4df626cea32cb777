#ifndef ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_RANKS_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_RANKS_H_

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "engine/device/streams.h"
#include "zerod/world.h"

namespace zerod::late {

// Notes the places that wait, as "bucket.cc:12", and leaves out those of one.
class WatchedStreams : public Streams {
 public:
  WatchedStreams();
  at::Tensor AllocatePinned(int64_t bytes) override;

  std::set<std::string> places;
  std::string left_out;

 protected:
  bool LeavesOut(const Place& place) override;
};

// The same ranks, on the late device and on the CPU.
struct Worlds {
  World late;
  World cpu;
};

struct Rank {
  Worlds together;
  Worlds alone;
  World scattering;  // Together and late, with a transport that has a reduce-scatter.
  std::shared_ptr<WatchedStreams> streams;
};

// Runs `body` in `size` processes, each with a late device. Its transport is as NCCL is: it has no
// tags, works in a stream of its own, and a wait for it holds back a stream and not the host.
void RunOnLateDevices(int size, const std::function<void(const Rank&)>& body);

}  // namespace zerod::late

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_RANKS_H_
