// What `zerod plan` prints.

#ifndef ZEROD_JOB_PLAN_PLAN_REPORT_H_
#define ZEROD_JOB_PLAN_PLAN_REPORT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "core/replica_plan.h"
#include "job/plan/resolve_config.h"

namespace zerod {

struct Plan {
  std::string model;  // As it was named.
  ConfigRequest request;
  ResolvedConfig resolved;
  std::string data;        // A line on the rows.
  std::string marked_row;  // One of them, with its targets marked. May be empty.
  std::string gpu;         // The name of the card, if it is for one.
  int64_t replicate_every = kReplicateOff;
  std::vector<std::string> warnings;
};

// For a person, without the warnings. Neither ends in a newline.
std::string DescribePlan(const Plan& plan, bool with_config);
std::string PlanToJson(const Plan& plan);

}  // namespace zerod

#endif  // ZEROD_JOB_PLAN_PLAN_REPORT_H_
