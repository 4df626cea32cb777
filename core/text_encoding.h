// Text in UTF-16 or UTF-32, as UTF-8.

#ifndef ZEROD_CORE_TEXT_ENCODING_H_
#define ZEROD_CORE_TEXT_ENCODING_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace zerod {

inline constexpr std::string_view kUtf8 = "UTF-8";

// Removes a byte order mark from `bytes`, and returns the encoding that it stands for, by iconv's
// name. With no mark, that is empty.
std::string_view ConsumeByteOrderMark(std::string_view& bytes);

// Appends the longest start of `bytes` that is valid in `encoding` to `utf8`, and returns its size.
size_t AppendDecoded(std::string_view bytes, std::string_view encoding, std::string& utf8);

}  // namespace zerod

#endif  // ZEROD_CORE_TEXT_ENCODING_H_
