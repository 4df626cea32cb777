#include "core/url.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/one_line.h"

namespace zerod {

absl::Status CheckUrl(std::string_view url) {
  const std::string_view rest = absl::StripSuffix(url.substr(kUrlScheme.size()), "/");
  // Without the URL, which would show them.
  if (rest.substr(0, rest.find('/')).find_first_of(":@") != rest.npos) {
    return absl::InvalidArgumentError(
        "an s3:// path takes no credentials or port: set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
        "and AWS_ENDPOINT_URL");
  }
  for (const std::string_view part : absl::StrSplit(rest, '/')) {
    if (part.empty() || part == "." || part == ".." ||
        std::ranges::any_of(part, absl::ascii_iscntrl)) {
      return absl::InvalidArgumentError(
          absl::StrCat(OneLine(url),
                       " must be s3://BUCKET/PATH, with no control character and no part that is "
                       "empty, '.' or '..'"));
    }
  }
  return absl::OkStatus();
}

}  // namespace zerod
