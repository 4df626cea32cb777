#include "client/progress.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace zerod {
namespace {

constexpr size_t kStepsInTheRate = 20;
constexpr int64_t kPlainLines = 20;
constexpr double kMostSecondsBetweenLines = 30;

std::string Clock(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e9));
  return whole < 3600 ? absl::StrFormat("%d:%02d", whole / 60, whole % 60)
                      : absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

Progress::Progress(Console& console, int64_t steps) : console_(console), steps_(steps) {
  console_.Status("Starting the workers and loading the model", Console::kAtOnce);
}

void Progress::Add(const v1::StepRecord& record) {
  const v1::StepDecision& decision = record.decision();
  const int64_t step = decision.next().step();
  if (std::exchange(generation_, record.generation()) != record.generation()) first_step_ = step;
  // A generation's first step includes loading the model.
  if (step <= first_step_ + 1) recent_.clear();
  recent_.push_back({.seconds = record.seconds(), .tokens = decision.tokens()});
  if (recent_.size() > kStepsInTheRate) recent_.pop_front();

  if (decision.action() == v1::STEP_ACTION_FAIL) return;  // The job's error says it all.
  if (decision.action() != v1::STEP_ACTION_APPLY && step - decision.next().applied() == 1) {
    console_.Note(absl::StrCat("step ", step, " was skipped: ", decision.reason(),
                               ". Later skips are only counted."));
  }

  const std::string figures = Figures(decision);
  seconds_since_line_ += record.seconds();
  if (step == steps_) {
    console_.Line(console_.is_terminal() ? WithBar(step, figures) : figures);
    console_.Status("Writing the model");
  } else if (console_.is_terminal()) {
    console_.Status(WithBar(step, figures));
  } else if (step == first_step_ || step % std::max<int64_t>(steps_ / kPlainLines, 1) == 0 ||
             seconds_since_line_ >= kMostSecondsBetweenLines) {
    console_.Line(figures);
    seconds_since_line_ = 0;
  }
}

void Progress::Add(const v1::JobEvent& event) {
  const int64_t step = event.step();
  if (event.kind() == v1::JOB_EVENT_KIND_STARTED && event.number() > 1) {
    console_.Line(absl::StrCat("Going on after step ", step, " with ", event.message()));
  } else if (event.kind() == v1::JOB_EVENT_KIND_SAVED && step < steps_) {
    console_.Line(absl::StrCat("Saved step ", step, " in ", event.message()));
  } else if (event.kind() == v1::JOB_EVENT_KIND_SAVE_FAILED) {
    console_.Note(absl::StrCat("warning: step ", step, " was not saved: ", event.message()));
  } else if (event.kind() == v1::JOB_EVENT_KIND_WENT_BACK && !event.message().empty()) {
    console_.Note(
        absl::StrCat(event.message(), ". Going back to ",
                     step > 0 ? absl::StrCat("the checkpoint of step ", step) : "the start", "."));
  }
}

std::string Progress::Figures(const v1::StepDecision& decision) const {
  Sample sum;
  for (const Sample& sample : recent_) {
    sum.seconds += sample.seconds;
    sum.tokens += sample.tokens;
  }
  const int64_t step = decision.next().step();
  const double rate = static_cast<double>(sum.tokens) / std::max(sum.seconds, 1e-6);
  const double left =
      sum.seconds / static_cast<double>(recent_.size()) * static_cast<double>(steps_ - step);
  std::string text = absl::StrFormat("step %d/%d  loss %.4f  %s tokens/s  %s left", step, steps_,
                                     decision.loss(), ShortCount(std::llround(rate)), Clock(left));
  if (const int64_t skipped = step - decision.next().applied(); skipped > 0) {
    absl::StrAppend(&text, "  ", skipped, " skipped");
  }
  return text;
}

std::string Progress::WithBar(int64_t step, const std::string& figures) const {
  // The bar keeps its length while the figures change theirs.
  const int room = console_.width() - std::max(static_cast<int>(figures.size()), 64) - 4;
  const int length = std::min(room, 30);
  if (length < 5) return figures;
  const int64_t filled = step * length / steps_;
  return absl::StrCat("[", std::string(filled, '#'), std::string(length - filled, '.'), "] ",
                      figures);
}

}  // namespace zerod
