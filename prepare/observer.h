// How slow work tells a person what it is doing, whether at a terminal or through a coordinator.

#ifndef ZEROD_PREPARE_OBSERVER_H_
#define ZEROD_PREPARE_OBSERVER_H_

#include <cstdint>
#include <string>
#include <string_view>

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

// "950", "12.3k", "81.9M", "6.7G".
std::string ShortCount(int64_t count);
// "1 step", "2 steps".
std::string Counted(int64_t count, std::string_view noun);
// "Downloading model.safetensors: 1.2GB of 6.7GB".
std::string DescribeDownload(std::string_view file, int64_t bytes, int64_t total);

}  // namespace zerod

#endif  // ZEROD_PREPARE_OBSERVER_H_
