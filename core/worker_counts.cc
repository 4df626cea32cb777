#include "core/worker_counts.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace zerod {
namespace {

constexpr int kNoEnd = std::numeric_limits<int>::max();

}  // namespace

WorkerCounts WorkerCounts::Where(int last, absl::FunctionRef<bool(int)> holds) {
  WorkerCounts counts;
  std::vector<Run>& runs = counts.runs_;
  for (int count = 1; count <= last; ++count) {
    if (!holds(count)) continue;
    if (runs.empty() || runs.back().last < count - 1) runs.push_back({count, count});
    runs.back().last = count == last ? kNoEnd : count;
  }
  return counts;
}

std::optional<WorkerCounts> WorkerCounts::Parse(std::string_view text) {
  WorkerCounts counts;
  int before = -1;
  for (const std::string_view part : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string_view, std::string_view> ends = absl::StrSplit(part, '-');
    Run run{};
    if (!absl::SimpleAtoi(ends.first, &run.first)) return std::nullopt;
    if (!absl::SimpleAtoi(ends.second, &run.last))
      run.last = part.ends_with('-') ? kNoEnd : run.first;
    if (run.first - 1 <= before || run.last < run.first) return std::nullopt;
    before = counts.runs_.emplace_back(run).last;
  }
  if (counts.Format() != text) return std::nullopt;
  return counts;
}

bool WorkerCounts::ContainsAll(int least, int greatest) const {
  return std::ranges::any_of(
      runs_, [&](const Run& run) { return run.first <= least && greatest <= run.last; });
}

std::string WorkerCounts::Format() const { return Join(",", "-", "-"); }

std::string WorkerCounts::Describe() const { return Join(", ", " to ", " or more"); }

std::string WorkerCounts::Join(std::string_view separator, std::string_view to,
                               std::string_view onwards) const {
  return absl::StrJoin(runs_, separator, [&](std::string* out, const Run& run) {
    absl::StrAppend(out, run.first);
    if (run.last == kNoEnd) {
      absl::StrAppend(out, onwards);
    } else if (run.last > run.first) {
      absl::StrAppend(out, to, run.last);
    }
  });
}

}  // namespace zerod
