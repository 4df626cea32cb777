// Seeds that are a function of what they are for, and of nothing that happened before.

#ifndef ZEROD_CORE_SEED_H_
#define ZEROD_CORE_SEED_H_

#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace zerod {

// A bijection in which every input bit affects every output bit (SplitMix64's output function).
constexpr uint64_t Scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t DeriveSeed(uint64_t seed, std::string_view purpose,
                              std::initializer_list<int64_t> numbers = {}) {
  seed = Scramble(seed);
  for (const char c : purpose) seed = Scramble(seed ^ static_cast<unsigned char>(c));
  seed = Scramble(seed ^ purpose.size());
  for (const int64_t number : numbers) seed = Scramble(seed ^ static_cast<uint64_t>(number));
  return seed;
}

}  // namespace zerod

#endif  // ZEROD_CORE_SEED_H_
