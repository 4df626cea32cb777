// Thins a job's history to what a chart can show, at a cost that does not grow with the history.

#ifndef ZEROD_SERVER_MONITOR_CURVES_H_
#define ZEROD_SERVER_MONITOR_CURVES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/monitor/cluster_view.h"

namespace zerod {

inline constexpr int64_t kMostCurvePoints = 512;
inline constexpr int64_t kMostStepsInAPoint = 8;

// Of a few steps' finite values. All NaN if there was none.
struct Spread {
  double mean = 0;
  double low = 0;
  double high = 0;
};

// The steps that end with `step`.
struct CurvePoint {
  int64_t step = 0;
  Spread loss;
  Spread lr;
  Spread grad_norm;
  Spread tokens_per_second;
};

struct Curves {
  // Points lie on multiples of the stride, a power of two, so they stay put while the job goes on.
  // Only the last may lie between.
  int64_t stride = 1;
  int64_t steps_in_a_point = 1;
  std::vector<CurvePoint> points;
};

// Of the steps `first` to `last` that the history has.
absl::StatusOr<Curves> ReadCurves(const ClusterView& cluster, const std::string& job_id,
                                  int64_t first, int64_t last);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_CURVES_H_
