// Learning rates that were set by hand, kept so that a job which goes back replays them.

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
// Stored as "50=0.001,80=schedule", with every bit of a rate.
class LrJournal {
 public:
  using Rate = std::optional<double>;  // None: the schedule's.
  static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

  static absl::Status CheckRate(double rate);
  static absl::StatusOr<LrJournal> Parse(std::string_view text);
  std::string Format(int64_t last_step = kEnd) const;

  Rate At(int64_t step) const;
  // Holds from `step` to the end: it drops the later changes, which a job that went back still had
  // before it.
  void Set(int64_t step, Rate rate);
  size_t size() const { return changes_.size(); }

 private:
  std::map<int64_t, Rate> changes_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_LR_JOURNAL_H_
