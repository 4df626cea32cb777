#include "prepare/observer.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace zerod {

std::string ShortCount(int64_t count) {
  if (count < 1000) return absl::StrCat(count);
  double scaled = static_cast<double>(count) / 1000;
  std::string_view units = "kMGT";
  while (scaled >= 999.95 && units.size() > 1) {
    scaled /= 1000;
    units.remove_prefix(1);
  }
  return absl::StrFormat("%.1f%c", scaled, units[0]);
}

std::string Counted(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string DescribeDownload(std::string_view file, int64_t bytes, int64_t total) {
  return absl::StrCat("Downloading ", file, ": ", ShortCount(bytes), "B",
                      total > 0 ? absl::StrCat(" of ", ShortCount(total), "B") : "");
}

}  // namespace zerod
