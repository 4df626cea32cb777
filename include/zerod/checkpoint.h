// The options and results of Engine's checkpoint calls. docs/checkpoints.md gives the format.

#ifndef ZEROD_CHECKPOINT_H_
#define ZEROD_CHECKPOINT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace zerod {

struct SaveOptions {
  // Letters, digits, '_', '-' and '.'. By default "step-N". An existing tag is replaced.
  std::string tag;
  std::string user_state;  // Any bytes, such as a place in the data. Rank 0's are saved.
  // StartSave() writes directly if this rank's copy would be larger. By default the copies on one
  // machine may take half of its spare memory.
  std::optional<int64_t> max_copy_bytes;
};

struct LoadOptions {
  std::string tag;  // By default the latest that is not damaged.
  // Parameters and buffers only: the optimizer, the step and the loss scale stay as they are.
  bool weights_only = false;
  // Whether a tensor that only the module or only the checkpoint has is an error.
  bool strict = true;
};

struct LoadResult {
  std::string tag;
  int64_t step = 0;
  std::string user_state;
  std::vector<std::string> missing;     // In the module only. They keep their values.
  std::vector<std::string> unexpected;  // In the checkpoint only.
  std::vector<std::string> damaged;     // Why each later checkpoint was passed over.
};

}  // namespace zerod

#endif  // ZEROD_CHECKPOINT_H_
