#include "server/monitor/curves.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "core/status_macros.h"

namespace zerod {
namespace {

constexpr double kNone = std::numeric_limits<double>::quiet_NaN();

int64_t StepOf(const v1::StepRecord& record) { return record.decision().next().step(); }

Spread SpreadOf(std::span<const v1::StepRecord> records, double (*get)(const v1::StepRecord&)) {
  Spread spread{.mean = 0, .low = kNone, .high = kNone};
  int count = 0;
  for (const v1::StepRecord& record : records) {
    const double value = get(record);
    if (!std::isfinite(value)) continue;
    spread.mean += (value - spread.mean) / ++count;
    spread.low = std::fmin(spread.low, value);
    spread.high = std::fmax(spread.high, value);
  }
  if (count == 0) spread.mean = kNone;
  return spread;
}

bool HadTargets(const v1::StepRecord& record) {
  return record.decision().action() != v1::STEP_ACTION_SKIP_NO_TARGETS;
}

double Loss(const v1::StepRecord& record) {
  return HadTargets(record) ? record.decision().loss() : kNone;
}
double LearningRate(const v1::StepRecord& record) { return record.decision().lr(); }
double Norm(const v1::StepRecord& record) {
  return HadTargets(record) ? record.decision().grad_norm() : kNone;
}
double Speed(const v1::StepRecord& record) {
  return static_cast<double>(record.decision().tokens()) / record.seconds();
}

}  // namespace

absl::StatusOr<Curves> ReadCurves(const ClusterView& cluster, const std::string& job_id,
                                  int64_t first, int64_t last) {
  Curves curves;
  if (first > last) return curves;
  // A job that began at a checkpoint has no records of the steps before it.
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::StepRecord> records,
                         cluster.ReadSteps(job_id, std::max<int64_t>(first, 1) - 1, 1));
  if (records.empty()) return curves;
  int64_t done = StepOf(records.front()) - 1;
  while ((last - 1) / curves.stride - done / curves.stride >= kMostCurvePoints) curves.stride *= 2;
  curves.steps_in_a_point = std::min(curves.stride, kMostStepsInAPoint);

  while (done < last) {
    const int64_t end = std::min(last, (done / curves.stride + 1) * curves.stride);
    const int64_t after = std::max(done, end - curves.steps_in_a_point);
    ZEROD_ASSIGN_OR_RETURN(records, cluster.ReadSteps(job_id, after, end - after));
    if (records.empty()) break;  // The job has just rolled back.
    curves.points.push_back({StepOf(records.back()), SpreadOf(records, Loss),
                             SpreadOf(records, LearningRate), SpreadOf(records, Norm),
                             SpreadOf(records, Speed)});
    done = end;
  }
  return curves;
}

}  // namespace zerod
