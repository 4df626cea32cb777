#include "client/terminal/progress.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/terminal/job_view.h"
#include "core/number_text.h"

namespace zerod {
namespace {

constexpr size_t kStepsInTheAverage = 20;
constexpr int64_t kPlainLines = 20;
constexpr double kMostSecondsBetweenLines = 30;

}  // namespace

Progress::Progress(Console& console, int64_t steps) : console_(console), steps_(steps) {
  if (steps_ > 0) console_.Status("Starting the workers and loading the model", Console::kAtOnce);
}

void Progress::Tell(std::string_view text) {
  steps_ > 0 ? console_.Line(text) : console_.Note(text);
}

void Progress::Add(const v1::StepRecord& record) {
  if (steps_ == 0) return;
  const v1::StepDecision& decision = record.decision();
  const int64_t step = decision.next().step();
  if (std::exchange(generation_, record.generation()) != record.generation()) first_step_ = step;
  // A generation's first step includes loading the model.
  if (step <= first_step_ + 1) recent_.clear();
  recent_.push_back({.seconds = record.seconds(), .tokens = decision.tokens()});
  if (recent_.size() > kStepsInTheAverage) recent_.pop_front();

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
  switch (event.kind()) {
    case v1::JOB_EVENT_KIND_STARTED:
      if (std::exchange(started_, true) && steps_ > 0) {
        console_.Line(
            absl::StrCat("Going on after step ", event.step(), " with ", event.message()));
      }
      return;
    case v1::JOB_EVENT_KIND_SAVED:
      if (event.step() == steps_) return;
      break;
    case v1::JOB_EVENT_KIND_PAUSED:  // The runner and `train` say these in their own words.
    case v1::JOB_EVENT_KIND_CANCELLED:
    case v1::JOB_EVENT_KIND_FAILED:
    case v1::JOB_EVENT_KIND_SUCCEEDED:
      return;
    default:
      break;
  }
  const Phrase line = DescribeEvent(event);
  if (line.style == Style::kWarning) {
    console_.Note(line.text);
  } else if (!line.text.empty()) {
    Tell(line.text);
  }
}

std::string Progress::Figures(const v1::StepDecision& decision) const {
  Sample sum;
  for (const Sample& sample : recent_) {
    sum.seconds += sample.seconds;
    sum.tokens += sample.tokens;
  }
  const int64_t step = decision.next().step();
  const double throughput = static_cast<double>(sum.tokens) / std::max(sum.seconds, 1e-6);
  const double left =
      sum.seconds / static_cast<double>(recent_.size()) * static_cast<double>(steps_ - step);
  std::string text =
      absl::StrFormat("step %d/%d  loss %.4f  %s tokens/s  %s left", step, steps_, decision.loss(),
                      ShortCount(std::llround(throughput)), Clock(left));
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
  return absl::StrCat(Bar(step, steps_, length), " ", figures);
}

}  // namespace zerod
