// Sends the replies that are ready, so that a job with many holds up no other, and no write.

#ifndef ZEROD_SERVER_OUTBOX_H_
#define ZEROD_SERVER_OUTBOX_H_

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace zerod {

// Each job has a lane, and one thread takes a reply from each lane in turn. Thread-safe.
class Outbox {
 public:
  using Replies = std::vector<std::pair<std::string, absl::AnyInvocable<void()>>>;  // With lanes.

  // Sends what is left.
  ~Outbox() {
    {
      const absl::MutexLock lock(mutex_);
      stopping_ = true;
    }
    sender_.join();
  }

  // Holds `until_sent` until the last of them is.
  void Post(Replies replies, const std::shared_ptr<void>& until_sent) {
    const absl::MutexLock lock(mutex_);
    for (auto& [lane, send] : replies) lanes_[lane].push_back({std::move(send), until_sent});
  }

 private:
  struct Reply {
    absl::AnyInvocable<void()> send;
    std::shared_ptr<void> until_sent;
  };

  void Send() {
    while (std::optional<Reply> reply = Take()) reply->send();
  }

  std::optional<Reply> Take() {
    const auto has_work = [this] {
      mutex_.AssertReaderHeld();
      return !lanes_.empty() || stopping_;
    };
    const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
    if (lanes_.empty()) return std::nullopt;
    auto lane = lanes_.upper_bound(last_lane_);
    if (lane == lanes_.end()) lane = lanes_.begin();
    last_lane_ = lane->first;
    Reply reply = std::move(lane->second.front());
    lane->second.pop_front();
    if (lane->second.empty()) lanes_.erase(lane);
    return reply;
  }

  absl::Mutex mutex_;
  std::map<std::string, std::deque<Reply>> lanes_ ABSL_GUARDED_BY(mutex_);
  std::string last_lane_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sender_{&Outbox::Send, this};
};

}  // namespace zerod

#endif  // ZEROD_SERVER_OUTBOX_H_
