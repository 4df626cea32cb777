#include "core/text_encoding.h"

#include <iconv.h>

#include <utility>

#include "absl/strings/strip.h"

namespace zerod {

std::string_view ConsumeByteOrderMark(std::string_view& bytes) {
  using std::string_view_literals::operator""sv;
  // UTF-32's little-endian mark begins with UTF-16's, so it comes first.
  constexpr std::pair<std::string_view, std::string_view> kMarks[] = {
      {"\xef\xbb\xbf", kUtf8},
      {"\xff\xfe\0\0"sv, "UTF-32LE"},
      {"\0\0\xfe\xff"sv, "UTF-32BE"},
      {"\xff\xfe", "UTF-16LE"},
      {"\xfe\xff", "UTF-16BE"}};
  for (const auto& [mark, encoding] : kMarks) {
    if (absl::ConsumePrefix(&bytes, mark)) return encoding;
  }
  return "";
}

size_t AppendDecoded(std::string_view bytes, std::string_view encoding, std::string& utf8) {
  iconv_t decoder = iconv_open("UTF-8", std::string(encoding).c_str());
  char* in = const_cast<char*>(bytes.data());
  size_t in_left = bytes.size();
  size_t out_left = 2 * bytes.size();
  utf8.resize(utf8.size() + out_left);
  char* out = utf8.data() + utf8.size() - out_left;
  iconv(decoder, &in, &in_left, &out, &out_left);
  iconv_close(decoder);
  utf8.resize(utf8.size() - out_left);
  return bytes.size() - in_left;
}

}  // namespace zerod
