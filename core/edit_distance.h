// How far one spelling is from another, for suggesting what was meant.

#ifndef ZEROD_CORE_EDIT_DISTANCE_H_
#define ZEROD_CORE_EDIT_DISTANCE_H_

#include <algorithm>
#include <numeric>
#include <string_view>
#include <vector>

namespace zerod {

// Exact up to `limit`, and otherwise only above it.
inline size_t EditDistance(std::string_view a, std::string_view b, size_t limit) {
  if (std::max(a.size(), b.size()) - std::min(a.size(), b.size()) > limit) return limit + 1;
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
    if (std::ranges::min(row) > limit) return limit + 1;
  }
  return row.back();
}

}  // namespace zerod

#endif  // ZEROD_CORE_EDIT_DISTANCE_H_
