// The rotary embedding's part of a model's config.json.

#ifndef ZEROD_CORE_MODEL_MODEL_ROPE_H_
#define ZEROD_CORE_MODEL_MODEL_ROPE_H_

#include "core/model/model_config_reader.h"
#include "core/model/model_spec.h"

namespace zerod {

// Sets the rope_ members from head_dim and max_positions, and raises that if scaling adds some.
void ReadRope(ModelConfigReader& in, ModelSpec& spec);

}  // namespace zerod

#endif  // ZEROD_CORE_MODEL_MODEL_ROPE_H_
