// What a job's preparation tells the coordinator about running it on other workers than it had in
// view. Both are keys in JobSpec::description, and a job may lack either.

#ifndef ZEROD_CORE_JOB_BOUNDS_H_
#define ZEROD_CORE_JOB_BOUNDS_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

namespace zerod {

// The WorkerCounts on which the job fits in memory.
inline constexpr char kFittingWorkersKey[] = "fitting_workers";
// Of a job whose threads nobody chose, and whose bits need not repeat. Each generation gets so
// many, or its share of the cores if that is less.
inline constexpr char kMostThreadsKey[] = "most_threads";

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

 private:
  struct Run {
    int first;
    int last;
  };

  std::string Join(std::string_view separator, std::string_view to, std::string_view onwards) const;

  std::vector<Run> runs_;  // In order, and apart.
};

}  // namespace zerod

#endif  // ZEROD_CORE_JOB_BOUNDS_H_
