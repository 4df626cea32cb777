// A sum of non-negative doubles that is never rounded, so neither the order of the terms nor their
// grouping by thread or by rank can change it.

#ifndef ZEROD_CORE_EXACT_SUM_H_
#define ZEROD_CORE_EXACT_SUM_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace zerod {

class ExactSum {
 public:
  // `term` is not negative. An Inf or a NaN makes the sum non-finite for good.
  void Add(double term);
  void Add(const ExactSum& other);

  bool finite() const { return finite_; }
  // The nearest double, or NaN if the sum is not finite.
  double Value() const;

  // Equal sums have equal bytes.
  std::string Serialize() const;
  static absl::StatusOr<ExactSum> Parse(std::string_view bytes);

  bool operator==(const ExactSum&) const = default;

 private:
  // A little-endian integer in units of 2^-1074, with room for 2^64 terms of any size.
  std::array<uint64_t, 34> words_{};
  bool finite_ = true;
};

}  // namespace zerod

#endif  // ZEROD_CORE_EXACT_SUM_H_
