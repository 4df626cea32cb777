// What the tests of both kinds of tokenizer share: a vocabulary, and tokens shown by their names.

#ifndef ZEROD_TESTS_DATA_TOKENIZER_TOKENIZER_FIXTURE_H_
#define ZEROD_TESTS_DATA_TOKENIZER_TOKENIZER_FIXTURE_H_

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "data/tokenizer/tokenizer.h"
#include "tests/support/temp_dir.h"

namespace zerod {

class TokenizerFixture : public testing::Test {
 protected:
  // `tokens` are separated by spaces, in the order of their ids.
  explicit TokenizerFixture(std::string_view tokens) { tokens_ = absl::StrSplit(tokens, ' '); }

  virtual absl::StatusOr<Tokenizer> Load() = 0;

  // The entries of tokenizer.json's "vocab".
  std::string Vocab() const {
    std::vector<std::string> entries;
    entries.reserve(tokens_.size());
    for (const std::string& token : tokens_) {
      entries.push_back(absl::StrCat("\"", token, "\": ", entries.size()));
    }
    return absl::StrJoin(entries, ",");
  }

  // The tokens, separated by spaces. An added token shows as its id.
  std::string Tokens(std::string_view text) {
    Encoding encoding;
    EXPECT_EQ(Load().value().Encode(text, encoding), absl::OkStatus());
    lost_bytes_ = encoding.lost_bytes;
    return absl::StrJoin(encoding.ids, " ", [&](std::string* out, int32_t id) {
      *out += id < std::ssize(tokens_) ? tokens_[id] : absl::StrCat(id);
    });
  }

  TempDir dir_;
  std::vector<std::string> tokens_;
  int64_t lost_bytes_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_DATA_TOKENIZER_TOKENIZER_FIXTURE_H_
