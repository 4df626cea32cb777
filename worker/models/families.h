// The model families, of which MakeCausalLm() picks one.

#ifndef ZEROD_WORKER_MODELS_FAMILIES_H_
#define ZEROD_WORKER_MODELS_FAMILIES_H_

#include <memory>

#include "worker/models/causal_lm.h"

namespace zerod {

std::shared_ptr<CausalLm> MakeGpt2(const ModelSpec& spec, const ModelOptions& options);
std::shared_ptr<CausalLm> MakeLlama(const ModelSpec& spec, const ModelOptions& options);

}  // namespace zerod

#endif  // ZEROD_WORKER_MODELS_FAMILIES_H_
