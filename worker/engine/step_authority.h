#ifndef ZEROD_WORKER_ENGINE_STEP_AUTHORITY_H_
#define ZEROD_WORKER_ENGINE_STEP_AUTHORITY_H_

#include <string>
#include <string_view>

#include "core/step_rule.h"

namespace zerod {

// A coordinator, as the engine sees it.
class StepAuthority {
 public:
  virtual ~StepAuthority() = default;

  // Returns the state that the engine starts in. Throws unless this is the job's only engine and
  // `config` is the job's.
  virtual StepState Enlist(std::string_view config) = 0;
  // Returns when every rank has reported.
  virtual StepDecision Decide(const StepReport& report) = 0;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_ENGINE_STEP_AUTHORITY_H_
