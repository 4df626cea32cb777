#include "server/jobs/pace.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/jobs/limits.h"

namespace zerod {
namespace {

constexpr size_t kWindow = 20;  // Steps.
constexpr double kNewestWeight = 0.25;
// A straggler takes so many times as long as the median of the others, over so many steps at least.
constexpr double kSlowRatio = 1.5;
constexpr int64_t kFewestSteps = 4;
constexpr double kNoiseSeconds = 0.01;

}  // namespace

void Pace::OnHeartbeat(int rank, int64_t collective, std::string_view label, int64_t work) {
  if (work > ranks_[rank].work) {
    ranks_[rank].work = work;
    still_ = absl::ZeroDuration();
  }
  if (collective <= ranks_[rank].collective) return;
  ranks_[rank].collective = collective;
  ranks_[rank].label = label.substr(0, kMaxNameBytes);
  still_ = absl::ZeroDuration();
}

void Pace::OnReport(int rank, const v1::RankUsage& usage, size_t micro_batches) {
  Rank& own = ranks_[rank];
  own.usage = usage;
  own.reported = true;
  still_ = absl::ZeroDuration();
  // The first step also warms up.
  if (steps_ == 0 || micro_batches == 0 || !std::isfinite(usage.compute_seconds())) return;
  const auto add = [](double& average, double seconds) {
    average = average > 0 ? std::lerp(average, seconds, kNewestWeight) : seconds;
  };
  add(own.seconds_per_step, usage.compute_seconds());
  add(own.seconds_per_micro_batch, usage.compute_seconds() / static_cast<double>(micro_batches));
}

void Pace::OnStep(double seconds, int64_t tokens) {
  for (Rank& rank : ranks_) rank.reported = false;
  // The first step also loads the model, so it counts only until there is another.
  if (++steps_ == 2 || window_.size() == kWindow) window_.pop_front();
  window_.push_back({.seconds = seconds, .tokens = tokens});
}

double Pace::seconds_per_step() const {
  double sum = 0;
  for (const Step& step : window_) sum += step.seconds;
  return window_.empty() ? 0 : sum / static_cast<double>(window_.size());
}

double Pace::tokens_per_second() const {
  double tokens = 0;
  for (const Step& step : window_) tokens += static_cast<double>(step.tokens);
  const double seconds = seconds_per_step() * static_cast<double>(window_.size());
  return seconds > 0 ? tokens / seconds : 0;
}

v1::RankStatus Pace::StatusOf(int rank) const {
  const Rank& own = ranks_[rank];
  v1::RankStatus status;
  status.set_rank(rank);
  if (own.usage.ByteSizeLong() > 0) *status.mutable_usage() = own.usage;
  status.set_collective(own.collective);
  status.set_collective_label(own.label);
  status.set_reported(own.reported);
  return status;
}

Pace::Straggler Pace::FurthestBehind() const {
  const auto progress = [](const Rank& rank) { return std::pair(rank.reported, rank.collective); };
  const auto where = [](const Rank& rank) {
    return absl::StrCat("collective ", rank.collective,
                        rank.label.empty() ? "" : absl::StrCat(" (", rank.label, ")"));
  };
  const auto [last, first] = std::ranges::minmax_element(ranks_, {}, progress);
  if (progress(*last) == progress(*first)) return {.what = "got no further than " + where(*last)};
  return {.rank = static_cast<int>(last - ranks_.begin()),
          .what = absl::StrCat(
              "got no further than ", where(*last), ", while rank ", first - ranks_.begin(),
              " waits ", first->reported ? "for the step's decision" : "in " + where(*first))};
}

// Where micro-batches do not divide evenly, either measure alone misleads. A rank with more of them
// has longer steps, and one with fewer spreads the update's time over fewer.
std::optional<Pace::Straggler> Pace::Slowest() const {
  if (steps_ < kFewestSteps) return std::nullopt;
  const auto slowest = std::ranges::max_element(ranks_, {}, &Rank::seconds_per_step);
  double median = 0;
  for (const auto measure : {&Rank::seconds_per_step, &Rank::seconds_per_micro_batch}) {
    std::vector<double> seconds;
    for (const Rank& rank : ranks_) {
      if (rank.*measure > 0) seconds.push_back(rank.*measure);
    }
    if (seconds.size() < 2) return std::nullopt;
    const auto middle = seconds.begin() + (std::ssize(seconds) - 1) / 2;
    std::ranges::nth_element(seconds, middle);
    median = *middle;
    const double own = (*slowest).*measure;
    if (own < kSlowRatio * median || own - median < kNoiseSeconds) return std::nullopt;
  }
  return Straggler{
      .rank = static_cast<int>(slowest - ranks_.begin()),
      .what = absl::StrFormat("computes a micro-batch in %.3g s, and the others in %.3g s",
                              slowest->seconds_per_micro_batch, median)};
}

}  // namespace zerod
