// What the command line changes in a config.

#ifndef ZEROD_JOB_PLAN_CONFIG_OVERRIDES_H_
#define ZEROD_JOB_PLAN_CONFIG_OVERRIDES_H_

#include <span>
#include <string>

#include "absl/status/status.h"
#include "core/config/flat_json.h"
#include "job/plan/resolve_config.h"

namespace zerod {

inline constexpr std::string_view kWarmupKey = "scheduler.params.warmup_num_steps";
inline constexpr std::string_view kTotalKey = "scheduler.params.total_num_steps";

// Applies each KEY=VALUE of --set in order, and then the short flags. A value replaces all that was
// at or under its key.
absl::Status ApplyOverrides(std::span<const std::string> overrides, const ConfigFlags& flags,
                            FlatJson& values);

}  // namespace zerod

#endif  // ZEROD_JOB_PLAN_CONFIG_OVERRIDES_H_
