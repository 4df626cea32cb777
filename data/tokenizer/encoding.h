// What a tokenizer makes of a text.

#ifndef ZEROD_DATA_TOKENIZER_ENCODING_H_
#define ZEROD_DATA_TOKENIZER_ENCODING_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace zerod {

// A part of a text, in bytes.
struct Span {
  size_t begin = 0;
  size_t end = 0;
};

struct Encoding {
  std::vector<int32_t> ids;
  int64_t lost_bytes = 0;  // Of the text, for which the tokenizer has no token.
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_ENCODING_H_
