// What a rank did and when, for `zerod train --trace`. Use it from the training thread.

#ifndef ZEROD_ENGINE_COMM_TIMELINE_H_
#define ZEROD_ENGINE_COMM_TIMELINE_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace zerod {

class Timeline {
 public:
  // A collective lasts from its start to the end of the wait for it, so collectives overlap. The
  // others nest.
  enum class Kind { kCompute, kCollective, kWait, kCoordinator };

  struct Event {
    Kind kind;
    std::string name;
    absl::Time begin;
    absl::Time end;
  };

  // An event that lasts as long as this object. `name` must too.
  class Span {
   public:
    Span(Timeline& timeline, Kind kind, std::string_view name)
        : timeline_(timeline), kind_(kind), name_(name) {}
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() { timeline_.Record(kind_, name_, begin_); }

   private:
    Timeline& timeline_;
    Kind kind_;
    std::string_view name_;
    absl::Time begin_ = absl::Now();
  };

  // Until then, nothing is kept.
  void Enable() { enabled_ = true; }

  // An event that ends now.
  void Record(Kind kind, std::string_view name, absl::Time begin) {
    if (enabled_) events_.push_back({kind, std::string(name), begin, absl::Now()});
  }

  std::vector<Event> Take() { return std::exchange(events_, {}); }

 private:
  bool enabled_ = false;
  std::vector<Event> events_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_TIMELINE_H_
