// What `zerod train` shows while its job runs.

#ifndef ZEROD_CLIENT_TERMINAL_PROGRESS_H_
#define ZEROD_CLIENT_TERMINAL_PROGRESS_H_

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "client/terminal/console.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// Shows a job's steps: as a bar on a terminal, and otherwise as a line now and then. A job of no
// `steps` is a script, which shows its own and has standard output to itself.
class Progress {
 public:
  Progress(Console& console, int64_t steps);

  void Tell(std::string_view text);
  void Add(const v1::StepRecord& record);
  void Add(const v1::JobEvent& event);

 private:
  struct Sample {
    double seconds = 0;
    int64_t tokens = 0;
  };

  std::string Figures(const v1::StepDecision& decision) const;
  std::string WithBar(int64_t step, const std::string& figures) const;

  Console& console_;
  const int64_t steps_;
  std::deque<Sample> recent_;
  bool started_ = false;
  int64_t generation_ = 0;
  int64_t first_step_ = 0;  // Of that generation.
  double seconds_since_line_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_TERMINAL_PROGRESS_H_
