// How slow work tells a person what it is doing, whether at a terminal or through a coordinator.

#ifndef ZEROD_JOB_PREPARE_OBSERVER_H_
#define ZEROD_JOB_PREPARE_OBSERVER_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "core/number_text.h"

namespace zerod {

class Observer {
 public:
  virtual ~Observer() = default;

  // What is under way, until the next call. Empty: nothing.
  virtual void Doing(std::string_view what) = 0;
  // Comes often. `total` is 0 or less if unknown.
  virtual void Downloading(std::string_view file, int64_t bytes, int64_t total) = 0;
  // Something that has happened, and is worth keeping.
  virtual void Note(std::string_view text) = 0;
};

// "Downloading model.safetensors: 1.2GB of 6.7GB".
inline std::string DescribeDownload(std::string_view file, int64_t bytes, int64_t total) {
  return absl::StrCat("Downloading ", file, ": ", ShortCount(bytes), "B",
                      total > 0 ? absl::StrCat(" of ", ShortCount(total), "B") : "");
}

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_OBSERVER_H_
