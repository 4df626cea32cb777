#ifndef ZEROD_TESTS_SOAK_RUN_PLAN_H_
#define ZEROD_TESTS_SOAK_RUN_PLAN_H_

#include <array>
#include <filesystem>
#include <ostream>

#include "tests/soak/plan.h"
#include "tests/soak/workload.h"

namespace zerod::soak {

// By Action: the faults that were seen to take effect.
using Tally = std::array<int, kActions>;

// Trains the workload in `dir` under the plan's faults, and tells `trace` of each. Throws unless
// the job ends as an undisturbed one does, and leaves nothing behind. One at a time in a process.
// `store_port` is a StoreServer's, if the plan needs one.
Tally RunPlan(const Plan& plan, const Workload& workload, const std::filesystem::path& dir,
              int store_port, std::ostream& trace);

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_RUN_PLAN_H_
