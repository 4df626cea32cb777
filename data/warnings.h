// What the user should hear about their data.

#ifndef ZEROD_DATA_WARNINGS_H_
#define ZEROD_DATA_WARNINGS_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace zerod {

// One line for each kind of warning, however many files or rows it concerns.
class Warnings {
 public:
  void Add(const std::string& what, std::string_view where);
  // Its line also says how many of the rows it concerns.
  void AddForRow(const std::string& what, std::string_view where);
  // Only the first few keys get a line of their own.
  void AddUnusedKey(const std::string& key, std::string_view where);
  // Takes over those of data that follows this one's.
  void Append(const Warnings& later);

  std::vector<std::string> Lines(int64_t rows) const;

 private:
  struct Places {
    std::string first;
    int64_t count = 0;
    bool are_rows = false;

    void Add(std::string_view where, int64_t more);
  };

  Places& PlacesOfKey(const std::string& key);

  std::map<std::string, Places> places_;
  std::map<std::string, Places> keys_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_WARNINGS_H_
