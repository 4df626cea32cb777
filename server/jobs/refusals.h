// The workers that have declined a job or a task, and why.

#ifndef ZEROD_SERVER_JOBS_REFUSALS_H_
#define ZEROD_SERVER_JOBS_REFUSALS_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "rpc/lease.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// A worker that is restarted has declined nothing.
class Refusals {
 public:
  // The cause may pass, as a full disk does. But to ask again restarts a running job, so a refusal
  // holds for 4 leases, the same worker's next for 16, and so on.
  void Add(const v1::WorkerId& worker, std::string why, Lease lease) {
    constexpr int kGrowth = 4;
    Refusal& refusal = refusals_[{worker.name(), worker.incarnation()}];
    refusal.why = std::move(why);
    refusal.left = refusal.term = std::max(kGrowth * refusal.term, lease.first_back_off());
  }

  // Continues a sentence that begins with the worker's name. Null unless a refusal holds.
  const std::string* Find(const v1::WorkerId& worker) const {
    if (refusals_.empty()) return nullptr;
    const auto found = refusals_.find({worker.name(), worker.incarnation()});
    const bool holds = found != refusals_.end() && found->second.left >= absl::ZeroDuration();
    return holds ? &found->second.why : nullptr;
  }

  bool empty() const { return refusals_.empty(); }

  void Tick(absl::Duration listened) {
    for (auto& [worker, refusal] : refusals_) refusal.left -= listened;
  }

 private:
  struct Refusal {
    std::string why;
    absl::Duration term;
    absl::Duration left;
  };

  std::map<std::pair<std::string, uint64_t>, Refusal> refusals_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_REFUSALS_H_
