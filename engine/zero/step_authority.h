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

  // What OnCreated() will load from a checkpoint, and so needs no initial values.
  enum class Resumes { kNothing, kTrained, kAll };

  // Throws unless this is the job's only engine and `config` is the job's.
  virtual Resumes Enlist(std::string_view config) = 0;
  virtual void OnCreated(EngineState& state) = 0;
  // Returns when every rank has reported.
  virtual StepDecision Decide(const StepReport& report) = 0;
  // The decision has been applied.
  virtual void OnStepEnded(EngineState& state) = 0;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_STEP_AUTHORITY_H_
