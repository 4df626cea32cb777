// The model families, of which MakeCausalLm() picks one.

#ifndef ZEROD_MODELS_LM_FAMILIES_H_
#define ZEROD_MODELS_LM_FAMILIES_H_

#include <memory>

#include "models/lm/causal_lm.h"

namespace zerod {

std::shared_ptr<CausalLm> MakeGpt2(const ModelSpec& spec, const ModelOptions& options);
std::shared_ptr<CausalLm> MakeLlama(const ModelSpec& spec, const ModelOptions& options);

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_FAMILIES_H_
