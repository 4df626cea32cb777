#include "server/jobs/lr_journal.h"

#include <iterator>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/number_text.h"

namespace zerod {
namespace {

constexpr std::string_view kSchedule = "schedule";

std::string Text(const LrJournal::Rate& rate) {
  return rate ? ExactText(*rate) : std::string(kSchedule);
}

}  // namespace

absl::Status LrJournal::CheckRate(double rate) {
  // The kernels take it as fp32.
  if (rate >= 0 && rate <= std::numeric_limits<float>::max()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("lr must be finite and 0 or more, not ", rate));
}

absl::StatusOr<LrJournal> LrJournal::Parse(std::string_view text) {
  LrJournal journal;
  int64_t before = 0;
  for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(item, absl::MaxSplits('=', 1));
    int64_t step = 0;
    double rate = 0;
    const bool has_rate = absl::SimpleAtod(parts.second, &rate) && CheckRate(rate).ok();
    if (!absl::SimpleAtoi(parts.first, &step) || step <= before ||
        (!has_rate && parts.second != kSchedule)) {
      return absl::InvalidArgumentError(
          absl::StrCat("lr_journal needs STEP=RATE with rising steps, not '", item, "'"));
    }
    journal.changes_[step] = has_rate ? Rate(rate) : std::nullopt;
    before = step;
  }
  return journal;
}

std::string LrJournal::Format(int64_t last_step) const {
  std::string text;
  for (const auto& [step, rate] : changes_) {
    if (step <= last_step) absl::StrAppend(&text, text.empty() ? "" : ",", step, "=", Text(rate));
  }
  return text;
}

LrJournal::Rate LrJournal::At(int64_t step) const {
  const auto later = changes_.upper_bound(step);
  return later == changes_.begin() ? std::nullopt : std::prev(later)->second;
}

void LrJournal::Set(int64_t step, Rate rate) {
  changes_.erase(changes_.lower_bound(step), changes_.end());
  if (At(step) != rate) changes_[step] = rate;
}

}  // namespace zerod
