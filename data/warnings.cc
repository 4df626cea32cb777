#include "data/warnings.h"

#include "absl/strings/str_cat.h"
#include "data/readers/bad_data.h"

namespace zerod {

void Warnings::Places::Add(std::string_view where, int64_t more) {
  if (count == 0) first = where;
  count += more;
}

Warnings::Places& Warnings::PlacesOfKey(const std::string& key) {
  constexpr size_t kMaxKeysNamed = 8;
  if (keys_.size() < kMaxKeysNamed || keys_.contains(key)) return keys_[key];
  return places_["further keys are not used"];
}

void Warnings::Add(const std::string& what, std::string_view where) { places_[what].Add(where, 1); }

void Warnings::AddForRow(const std::string& what, std::string_view where) {
  Places& places = places_[what];
  places.are_rows = true;
  places.Add(where, 1);
}

void Warnings::AddUnusedKey(const std::string& key, std::string_view where) {
  PlacesOfKey(Shortened(key)).Add(where, 1);
}

void Warnings::Append(const Warnings& later) {
  for (const auto& [key, places] : later.keys_) PlacesOfKey(key).Add(places.first, places.count);
  for (const auto& [what, places] : later.places_) {
    places_[what].are_rows = places.are_rows;
    places_[what].Add(places.first, places.count);
  }
}

std::vector<std::string> Warnings::Lines(int64_t rows) const {
  std::vector<std::string> lines;
  const auto add = [&](const Places& places, std::string_view what) {
    const int64_t more = places.count - 1;
    lines.push_back(absl::StrCat(
        places.first, more > 0 ? absl::StrCat(" and ", more, " more") : "", ": ", what,
        places.are_rows ? absl::StrCat(" (", places.count, " of ", rows, " rows)") : ""));
  };
  for (const auto& [what, places] : places_) add(places, what);
  for (const auto& [key, places] : keys_)
    add(places, absl::StrCat("the key '", key, "' is not used"));
  return lines;
}

}  // namespace zerod
