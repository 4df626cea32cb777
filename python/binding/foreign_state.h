// Another library's checkpoint. Python describes it, and reads its bytes.

#ifndef ZEROD_PYTHON_BINDING_FOREIGN_STATE_H_
#define ZEROD_PYTHON_BINDING_FOREIGN_STATE_H_

#include <span>
#include <string>

#include "engine/state/state_io.h"
#include "python/binding/binding.h"

namespace zerod::python {

struct ForeignState : StateSource {
  std::string location() const override { return folder; }
  const CheckpointHeader& header() const override { return described; }
  // Throws what Python does.
  absl::Status Read(const std::string& tensor, const std::string& slot, int64_t offset,
                    std::span<char> out) const override;

  std::string folder;
  CheckpointHeader described;
  Held read;  // Takes a tensor, a slot, the first byte, and a memoryview.
};

}  // namespace zerod::python

#endif  // ZEROD_PYTHON_BINDING_FOREIGN_STATE_H_
