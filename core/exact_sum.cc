#include "core/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace zerod {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kFractionBits = 52;
constexpr int kLowestExponent = -1074;

void AddWithCarry(uint64_t* word, uint64_t value) {
  while (__builtin_add_overflow(*word, value, word)) {
    ++word;
    value = 1;
  }
}

}  // namespace

void ExactSum::Add(double term) {
  if (!std::isfinite(term)) {
    finite_ = false;
    return;
  }
  const auto bits = std::bit_cast<uint64_t>(std::abs(term));
  const auto exponent = static_cast<int>(bits >> kFractionBits);
  const uint64_t hidden_bit = uint64_t{1} << kFractionBits;
  const uint64_t significand = (bits & (hidden_bit - 1)) | (exponent > 0 ? hidden_bit : 0);
  const int position = std::max(exponent - 1, 0);
  const int shift = position % 64;
  uint64_t* word = &words_[position / 64];
  AddWithCarry(word, significand << shift);
  if (shift > 0) AddWithCarry(word + 1, significand >> (64 - shift));
}

void ExactSum::Add(const ExactSum& other) {
  const auto terms = other.words_;  // `other` may be this sum.
  for (size_t i = 0; i < terms.size(); ++i) AddWithCarry(&words_[i], terms[i]);
  finite_ = finite_ && other.finite_;
}

double ExactSum::Value() const {
  if (!finite_) return std::numeric_limits<double>::quiet_NaN();
  int top = static_cast<int>(words_.size()) - 1;
  while (top > 1 && words_[top] == 0) --top;
  // Two words hold more bits than a double; all below them can only break a tie.
  const bool sticky =
      std::any_of(words_.begin(), words_.begin() + top - 1, [](uint64_t w) { return w != 0; });
  const __uint128_t leading = (__uint128_t{words_[top]} << 64) | words_[top - 1] | (sticky ? 1 : 0);
  return std::ldexp(static_cast<double>(leading), 64 * (top - 1) + kLowestExponent);
}

std::string ExactSum::Serialize() const {
  if (!finite_) return "";
  return {reinterpret_cast<const char*>(words_.data()), sizeof(words_)};
}

absl::StatusOr<ExactSum> ExactSum::Parse(std::string_view bytes) {
  ExactSum sum;
  if (bytes.empty()) {
    sum.finite_ = false;
    return sum;
  }
  if (bytes.size() != sizeof(words_)) {
    return absl::InvalidArgumentError("an exact sum has the wrong number of bytes");
  }
  std::memcpy(sum.words_.data(), bytes.data(), bytes.size());
  // No real sum comes near the top, and one that did could carry out of it.
  if (sum.words_.back() >> 32 != 0) return absl::InvalidArgumentError("an exact sum is too large");
  return sum;
}

}  // namespace zerod
