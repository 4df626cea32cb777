// The numbers of workers that a job may run on.

#ifndef ZEROD_CORE_WORKER_COUNTS_H_
#define ZEROD_CORE_WORKER_COUNTS_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

namespace zerod {

// A set of numbers of workers. It may have gaps: more workers have smaller shards, but those on one
// machine share its memory.
class WorkerCounts {
 public:
  // Asks about 1 to `last`. The answer for `last` holds for every greater number too.
  static WorkerCounts Where(int last, absl::FunctionRef<bool(int)> holds);
  // Nothing unless Format() could have written `text`.
  static std::optional<WorkerCounts> Parse(std::string_view text);

  bool ContainsAll(int least, int greatest) const;
  std::string Format() const;    // "1,3-6,9-".
  std::string Describe() const;  // "1, 3 to 6, 9 or more".

  bool operator==(const WorkerCounts&) const = default;

 private:
  struct Run {
    int first;
    int last;

    bool operator==(const Run&) const = default;
  };

  std::string Join(std::string_view separator, std::string_view to, std::string_view onwards) const;

  std::vector<Run> runs_;  // In order, and apart.
};

}  // namespace zerod

#endif  // ZEROD_CORE_WORKER_COUNTS_H_
