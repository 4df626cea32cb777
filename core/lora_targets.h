// Which layers LoRA's targets name.

#ifndef ZEROD_CORE_LORA_TARGETS_H_
#define ZEROD_CORE_LORA_TARGETS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

// Those of the linear `layers` that `targets` name, in order. As in PEFT, a target is a layer's
// name or its last components, "all-linear", or a regular expression for the whole name. A target
// that matches nothing is InvalidArgument.
absl::StatusOr<std::vector<std::string>> MatchLoraTargets(const std::vector<std::string>& layers,
                                                          const std::vector<std::string>& targets);

}  // namespace zerod

#endif  // ZEROD_CORE_LORA_TARGETS_H_
