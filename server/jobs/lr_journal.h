// Learning rates that were set by hand, kept so that a job replays them after a rollback.

#ifndef ZEROD_SERVER_JOBS_LR_JOURNAL_H_
#define ZEROD_SERVER_JOBS_LR_JOURNAL_H_

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace zerod {

// The changes that people have made to a job's learning rate, by the first step that has each.
// Stored as "50=0.001,80=schedule", with every bit of a value.
class LrJournal {
 public:
  using Value = std::optional<double>;  // None: the schedule's.
  static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

  static absl::Status CheckValue(double lr);
  static absl::StatusOr<LrJournal> Parse(std::string_view text);
  std::string Format(int64_t last_step = kEnd) const;

  Value At(int64_t step) const;
  // Holds from `step` to the end: it drops the later changes, which a rollback may have left.
  void Set(int64_t step, Value lr);
  size_t size() const { return changes_.size(); }

 private:
  std::map<int64_t, Value> changes_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_LR_JOURNAL_H_
