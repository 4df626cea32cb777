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

std::string Text(const LrJournal::Value& lr) {
  return lr ? ExactText(*lr) : std::string(kSchedule);
}

}  // namespace

absl::Status LrJournal::CheckValue(double lr) {
  // The kernels take it as fp32.
  if (lr >= 0 && lr <= std::numeric_limits<float>::max()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("lr must be finite and 0 or more, not ", lr));
}

absl::StatusOr<LrJournal> LrJournal::Parse(std::string_view text) {
  LrJournal journal;
  int64_t before = 0;
  for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(item, absl::MaxSplits('=', 1));
    int64_t step = 0;
    double lr = 0;
    const bool has_lr = absl::SimpleAtod(parts.second, &lr) && CheckValue(lr).ok();
    if (!absl::SimpleAtoi(parts.first, &step) || step <= before ||
        (!has_lr && parts.second != kSchedule)) {
      return absl::InvalidArgumentError(
          absl::StrCat("lr_journal needs STEP=LR with rising steps, not '", item, "'"));
    }
    journal.changes_[step] = has_lr ? Value(lr) : std::nullopt;
    before = step;
  }
  return journal;
}

std::string LrJournal::Format(int64_t last_step) const {
  std::string text;
  for (const auto& [step, lr] : changes_) {
    if (step <= last_step) absl::StrAppend(&text, text.empty() ? "" : ",", step, "=", Text(lr));
  }
  return text;
}

LrJournal::Value LrJournal::At(int64_t step) const {
  const auto later = changes_.upper_bound(step);
  return later == changes_.begin() ? std::nullopt : std::prev(later)->second;
}

void LrJournal::Set(int64_t step, Value lr) {
  changes_.erase(changes_.lower_bound(step), changes_.end());
  if (At(step) != lr) changes_[step] = lr;
}

}  // namespace zerod
