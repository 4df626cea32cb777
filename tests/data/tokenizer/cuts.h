#ifndef ZEROD_TESTS_DATA_TOKENIZER_CUTS_H_
#define ZEROD_TESTS_DATA_TOKENIZER_CUTS_H_

#include <gtest/gtest.h>

#include <random>
#include <span>
#include <string>
#include <string_view>

#include "data/tokenizer/tokenizer.h"

namespace zerod {

// Whether a random text of `parts`, cut as it arrives, stays short and has the tokens of the whole.
inline testing::AssertionResult CutsChangeNothing(const Tokenizer& tokenizer,
                                                  std::span<const std::string_view> parts) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  std::string text;
  size_t done = 0;
  Encoding in_pieces;
  const auto encode_next = [&](size_t size) {
    const std::string_view piece = std::string_view(text).substr(done, size);
    EXPECT_EQ(done == 0 ? tokenizer.Encode(piece, in_pieces)
                        : tokenizer.EncodeContinuation(piece, in_pieces),
              absl::OkStatus());
    done += size;
  };
  for (int i = 1; i <= 50'000; ++i) {
    text += parts[random() % parts.size()];
    if (i % 100 != 0) continue;
    encode_next(tokenizer.FindCut(std::string_view(text).substr(done)).value());
    if (text.size() - done >= 2000) return testing::AssertionFailure() << "no cut after " << done;
  }
  encode_next(text.size() - done);
  Encoding whole;
  EXPECT_EQ(tokenizer.Encode(text, whole), absl::OkStatus());
  return testing::AssertionResult(in_pieces.ids == whole.ids);
}

}  // namespace zerod

#endif  // ZEROD_TESTS_DATA_TOKENIZER_CUTS_H_
