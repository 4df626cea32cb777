#include "models/lm/causal_lm.h"

#include "models/lm/families.h"

namespace zerod {

std::shared_ptr<CausalLm> MakeCausalLm(const ModelSpec& spec, const ModelOptions& options) {
  return spec.family == ModelSpec::Family::kGpt2 ? MakeGpt2(spec, options)
                                                 : MakeLlama(spec, options);
}

ParameterGroup ParametersWithoutDecay(const CausalLm& model) {
  ParameterGroup group{.weight_decay = 0};
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.dim() == 1) group.parameters.push_back(parameter);
  }
  return group;
}

}  // namespace zerod
