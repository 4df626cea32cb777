// Tells a data set's splits and subsets apart, by its card or else by its files' paths.

#ifndef ZEROD_DATA_SPLITS_H_
#define ZEROD_DATA_SPLITS_H_

#include <compare>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"

namespace zerod {

// In lower case. A file that is in no split has no name and no subset.
struct Split {
  std::string subset;  // Such as "en".
  std::string name;    // Such as "train_sft".

  auto operator<=>(const Split&) const = default;
};

class SplitFinder {
 public:
  // `card` is the README.md of a Hugging Face data set, or empty.
  explicit SplitFinder(std::string_view card);

  // `file` is relative to the data set's folder.
  Split Of(const std::filesystem::path& file) const;

 private:
  struct Listed {
    std::string glob;
    Split split;
  };

  std::vector<Listed> listed_;
};

// Those of `splits` to read. Where that would join several that `request` does not name, it is an
// error that lists them.
absl::StatusOr<std::set<Split>> ChooseSplits(std::set<Split> splits, const DataRequest& request);

}  // namespace zerod

#endif  // ZEROD_DATA_SPLITS_H_
