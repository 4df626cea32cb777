// The work that a rendering may still do.
//
// Work is charged where it is done: by whatever makes, compares, searches or writes a value. So a
// filter that is built of those cannot forget to. A step is about as much as it takes to look up a
// variable, or to copy 32 bytes. All that is allocated is charged, which bounds memory too.

#ifndef ZEROD_DATA_JINJA_BUDGET_H_
#define ZEROD_DATA_JINJA_BUDGET_H_

#include <cstddef>
#include <utility>

#include "data/jinja/error.h"

namespace zerod::jinja {

// While one lives, it pays for what its thread does. Outside a rendering, work is free.
class Budget {
 public:
  Budget() : outer_(std::exchange(current_, this)) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget() { current_ = outer_; }

 private:
  friend void Charge(size_t steps);

  static inline thread_local Budget* current_ = nullptr;
  Budget* outer_;
  size_t steps_ = 0;
};

inline void Charge(size_t steps) {
  Budget* budget = Budget::current_;
  if (budget == nullptr) return;
  budget->steps_ += steps;
  if (budget->steps_ > kMaxSteps) Fail("the template takes more than ", kMaxSteps, " steps");
}

inline void ChargeForBytes(size_t bytes) { Charge(bytes / 32); }

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_BUDGET_H_
