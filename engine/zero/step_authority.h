#ifndef ZEROD_ENGINE_ZERO_STEP_AUTHORITY_H_
#define ZEROD_ENGINE_ZERO_STEP_AUTHORITY_H_

#include <string_view>

#include "core/step_rule.h"

namespace zerod {

class EngineState;

// A coordinator, as the engine sees it.
class StepAuthority {
 public:
  virtual ~StepAuthority() = default;

  // Throws unless this is the job's only engine and `config` is the job's. Returns whether
  // OnCreated() will load a checkpoint, so that initial values are not needed.
  virtual bool Enlist(std::string_view config) = 0;
  virtual void OnCreated(EngineState& state) = 0;
  // Returns when every rank has reported.
  virtual StepDecision Decide(const StepReport& report) = 0;
  // The decision has been applied.
  virtual void OnStepEnded(EngineState& state) = 0;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_STEP_AUTHORITY_H_
