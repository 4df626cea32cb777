// The streams of the late device.
//
// One stream lags: it does a piece of work only when the host cannot go on without it. The others
// do each piece as soon as their events allow. So if nothing orders a piece of the laggard's before
// a piece of another stream's, or of the host's, it comes after it. With each stream as the laggard
// in turn, every missing wait has the order that does harm.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_QUEUES_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_QUEUES_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <utility>

namespace zerod::late {

// Those of zerod::Stream, and then the transport's own, as NCCL has one.
inline constexpr int kStreams = 5;
inline constexpr int kTransportStream = 4;
inline constexpr int kNoLaggard = -1;

// After so many pieces of a stream's work.
struct Point {
  int stream = 0;
  int64_t pieces = 0;
};

class Queues {
 public:
  static Queues& Get() {
    static Queues queues;
    return queues;
  }
  static inline thread_local int current = 0;

  void SetLaggard(int stream) {
    ReachAll();
    laggard_ = stream;
  }

  Point Add(int stream, std::function<void()> work) { return Add(stream, {{}, std::move(work)}); }
  void Block(int stream, Point until) {
    Add(stream, {until, [] {}});
  }

  Point End(int stream) {
    const std::scoped_lock lock(mutex_);
    return {stream, done_[stream] + std::ssize(waiting_[stream])};
  }
  bool Reached(Point point) {
    const std::scoped_lock lock(mutex_);
    return done_[point.stream] >= point.pieces;
  }

  void Reach(Point point) {
    const std::scoped_lock lock(mutex_);
    while (!Reached(point)) {
      RunOne(laggard_);
      RunOthers();
    }
  }
  void ReachAll() {
    for (int stream = 0; stream < kStreams; ++stream) Reach(End(stream));
  }

  // As Reach(), for the code under test.
  void WaitOnHost(Point point) {
    const std::scoped_lock lock(mutex_);
    ++host_waits_;
    Reach(point);
  }
  int64_t host_waits() const { return host_waits_; }

 private:
  struct Piece {
    Point after;
    std::function<void()> work;
  };

  Point Add(int stream, Piece piece) {
    const std::scoped_lock lock(mutex_);
    waiting_[stream].push_back(std::move(piece));
    RunOthers();
    return End(stream);
  }

  bool RunOne(int stream) {
    if (waiting_[stream].empty() || !Reached(waiting_[stream].front().after)) return false;
    waiting_[stream].front().work();
    waiting_[stream].pop_front();
    ++done_[stream];
    return true;
  }

  void RunOthers() {
    for (bool ran = true; std::exchange(ran, false);) {
      for (int stream = 0; stream < kStreams; ++stream) {
        while (stream != laggard_ && RunOne(stream)) ran = true;
      }
    }
  }

  std::recursive_mutex mutex_;
  std::array<std::deque<Piece>, kStreams> waiting_;
  std::array<int64_t, kStreams> done_{};
  int laggard_ = kNoLaggard;
  int64_t host_waits_ = 0;
};

}  // namespace zerod::late

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_QUEUES_H_
