// What a checkpoint says besides its tensors' bytes. Nothing in it depends on the stage or on the
// number of workers.

#ifndef ZEROD_STORAGE_CHECKPOINT_HEADER_H_
#define ZEROD_STORAGE_CHECKPOINT_HEADER_H_

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "core/shape.h"
#include "core/step_rule.h"

namespace zerod {

// The slot that holds a tensor itself. Others hold optimizer state, such as "exp_avg".
inline constexpr char kValueSlot[] = "value";

// Names, aliases and the keys of maps are UTF-8. Slots are named like tags.
struct CheckpointTensor {
  enum class Kind { kParameter, kFrozenParameter, kBuffer };
  using Scalar = std::variant<int64_t, double>;

  std::string name;
  std::vector<std::string> aliases;  // The other names of a tied weight.
  std::vector<int64_t> shape;
  Kind kind = Kind::kParameter;
  std::map<std::string, Scalar> scalars;  // The same on all ranks, such as Adam's count.
  // Each slot's safetensors dtype ("F32", "BF16", "I64"). Every slot has numel() elements.
  std::map<std::string, std::string> slots;

  int64_t numel() const { return ElementsOfShape(shape); }
  bool operator==(const CheckpointTensor&) const = default;
};

// Every bit comes back as it was saved, and the tensors in their order.
struct CheckpointHeader {
  StepState step_state;
  std::string config_json;
  std::map<std::string, std::string> job;  // See core/job_description.h.
  std::string user_state;                  // Any bytes, at most 64 MiB.
  std::vector<CheckpointTensor> tensors;

  bool operator==(const CheckpointHeader&) const = default;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_CHECKPOINT_HEADER_H_
