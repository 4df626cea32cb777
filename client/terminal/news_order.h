// The order in which a watch's steps and events are shown.

#ifndef ZEROD_CLIENT_TERMINAL_NEWS_ORDER_H_
#define ZEROD_CLIENT_TERMINAL_NEWS_ORDER_H_

#include "absl/functional/function_ref.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

// Events come first in a message, but people read a job's history in the order of time.
inline void InOrderOfTime(const v1::WatchJobResponse& news,
                          absl::FunctionRef<void(const v1::JobEvent&)> on_event,
                          absl::FunctionRef<void(const v1::StepRecord&)> on_step) {
  auto step = news.steps().begin();
  for (const v1::JobEvent& event : news.events()) {
    while (step != news.steps().end() && step->time() <= event.time() &&
           step->decision().next().step() <= event.step()) {
      on_step(*step++);
    }
    on_event(event);
  }
  while (step != news.steps().end()) on_step(*step++);
}

}  // namespace zerod

#endif  // ZEROD_CLIENT_TERMINAL_NEWS_ORDER_H_
