// The rotary embedding's part of a model's config.json.

#ifndef ZEROD_MODELS_SPEC_ROPE_CONFIG_H_
#define ZEROD_MODELS_SPEC_ROPE_CONFIG_H_

#include "models/spec/config_reader.h"
#include "models/spec/model_spec.h"

namespace zerod {

// Sets the rope_ members from head_dim and max_positions, and raises that if scaling adds some.
void ReadRope(ModelConfigReader& in, ModelSpec& spec);
// The same, and `window_rope_theta`, with Gemma 3's defaults.
void ReadTwoRopes(ModelConfigReader& in, ModelSpec& spec);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_ROPE_CONFIG_H_
