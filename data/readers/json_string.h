// Quoting, for the readers that write their rows as JSON.

#ifndef ZEROD_DATA_READERS_JSON_STRING_H_
#define ZEROD_DATA_READERS_JSON_STRING_H_

#include <string>
#include <string_view>

namespace zerod {

// Appends `text` in quotes, as JSON. It does not check that `text` is UTF-8.
inline void AppendJsonString(std::string_view text, std::string& out) {
  out += '"';
  size_t plain = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto c = static_cast<unsigned char>(text[i]);
    if (c >= ' ' && c != '"' && c != '\\') continue;
    constexpr std::string_view kDigits = "0123456789abcdef";
    out.append(text.substr(plain, i - plain)).append("\\u00");
    out.append({kDigits[c >> 4], kDigits[c & 15]});
    plain = i + 1;
  }
  out.append(text.substr(plain)) += '"';
}

}  // namespace zerod

#endif  // ZEROD_DATA_READERS_JSON_STRING_H_
