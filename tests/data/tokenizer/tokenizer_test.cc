#include "data/tokenizer/tokenizer.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "data/tokenizer/pattern.h"
#include "tests/data/tokenizer/cuts.h"
#include "tests/data/tokenizer/tokenizer_fixture.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

constexpr std::string_view kLlama3Split = R"({"type": "Sequence", "pretokenizers": [
    {"type": "Split", "behavior": "Isolated", "invert": false, "pattern": {"Regex":
     "[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+"}},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]})";

// In tokens, Ġ is a space, Ċ a newline, and Ã© the two bytes of é.
class TokenizerTest : public TokenizerFixture {
 protected:
  TokenizerTest() : TokenizerFixture("a b c e 1 2 . Ġ Ċ Ã © ab bc abc aa Ġa ĠĠ 12 Ã© .Ċ ca") {}

  absl::StatusOr<Tokenizer> Load() override {
    return Tokenizer::Load(dir_.Write(
        "tokenizer.json",
        absl::StrCat("{", top_, R"("pre_tokenizer": )", pre_tokenizer_, R"(, "model": {)", model_,
                     R"("vocab": {)", Vocab(), R"(}, "merges": )", merges_, "}}")));
  }

  std::string merges_ = R"(["b c", "a b", "a a", "Ġ a", "Ġ Ġ", "1 2", "Ã ©", ". Ċ", "ab c"])";
  std::string pre_tokenizer_ = R"({"type": "ByteLevel", "add_prefix_space": false})";
  std::string model_;
  std::string top_;
};

TEST_F(TokenizerTest, MergesByRankAndThenFromTheLeft) {
  EXPECT_EQ(Tokens("abc"), "a bc");
  EXPECT_EQ(Tokens("aaa"), "aa a");
  EXPECT_EQ(Tokens("aab aab"), "a ab Ġa ab");
  merges_ = R"([["a", "b"], ["b", "c"], ["ab", "c"]])";
  EXPECT_EQ(Tokens("abc"), "abc");
}

TEST_F(TokenizerTest, IgnoreMergesTakesAWholeWordFromTheVocabulary) {
  model_ = R"("ignore_merges": true,)";
  EXPECT_EQ(Tokens("ca.cab"), "ca . c ab");
}

TEST_F(TokenizerTest, TheLastSpaceOfARunGoesWithTheNextWord) {
  EXPECT_EQ(Tokens("a   a.\n12é"), "a ĠĠ Ġa . Ċ 12 Ã©");
}

TEST_F(TokenizerTest, FollowsThePreTokenizerInTheFile) {
  pre_tokenizer_ = kLlama3Split;
  EXPECT_EQ(Tokens("a.\n12121"), "a .Ċ 12 1 2 1");
  pre_tokenizer_ = R"({"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true},
      {"type": "ByteLevel", "add_prefix_space": true}]})";
  EXPECT_EQ(Tokens("a12 a"), "Ġa Ġ 1 Ġ 2 Ġa");
}

TEST_F(TokenizerTest, NormalizesFirst) {
  top_ = R"("normalizer": {"type": "NFC"},)";
  EXPECT_EQ(Tokens("e\u0301"), "Ã©");
}

TEST_F(TokenizerTest, AddedTokensFollowTheirOptions) {
  top_ = R"("added_tokens": [{"id": 90, "content": "<s>"}, {"id": 91, "content": "<s>a"},
      {"id": 92, "content": "<l>", "lstrip": true}, {"id": 93, "content": "<r>", "rstrip": true},
      {"id": 94, "content": "cc", "single_word": true}],)";
  EXPECT_EQ(Tokens("b<s>b<s>ab"), "b 90 b 91 b");
  EXPECT_EQ(Tokens("a \n<l> <r> \u3000a"), "a 92 Ġ 93 a");
  EXPECT_EQ(Tokens("cc.écc"), "94 . Ã© c c");
}

TEST_F(TokenizerTest, CountsBytesThatHaveNoToken) {
  EXPECT_EQ(Tokens("axb.axb"), "ab . ab");
  EXPECT_EQ(lost_bytes_, 2);
}

// A quadratic method would not end before the test's time limit.
TEST_F(TokenizerTest, EncodesAVeryLongWord) {
  Encoding encoding;
  ASSERT_EQ(Load().value().Encode(std::string(2'000'000, 'a'), encoding), absl::OkStatus());
  EXPECT_TRUE(encoding.ids == std::vector<int32_t>(1'000'000, 14));
}

TEST_F(TokenizerTest, ATextInPiecesGivesTheSameTokensInBoundedMemory) {
  top_ = R"("added_tokens": [{"id": 90, "content": "<r>", "rstrip": true},
                             {"id": 91, "content": "a b"}],)";
  const std::string_view parts[] = {"a", "b", "c", " ", "  ", "\n", ".\n", "12", "é", "<r>"};
  const std::string with_prefix = absl::StrReplaceAll(pre_tokenizer_, {{"false", "true"}});
  for (const std::string& splitter :
       std::vector{pre_tokenizer_, with_prefix, std::string(kLlama3Split)}) {
    pre_tokenizer_ = splitter;
    EXPECT_TRUE(CutsChangeNothing(Load().value(), parts)) << splitter;
  }
}

TEST_F(TokenizerTest, ATextWithoutSpacesCanBeCutToo) {
  pre_tokenizer_ = kLlama3Split;
  std::string text;
  for (int i = 0; i < 1000; ++i) text += "éé.\n";
  const std::string rest = text.substr(Load().value().FindCut(text).value());
  EXPECT_LT(rest.size(), 1000);
  EXPECT_TRUE(rest.starts_with(".\n"));
}

TEST_F(TokenizerTest, MarksTheTokensThatTouchASpanThoughTheNormalizerMovesThem) {
  top_ = R"("normalizer": {"type": "NFC"},
            "added_tokens": [{"id": 90, "content": "<r>", "rstrip": true, "special": true}],)";
  const std::string text = "e\u0301e\u0301. a.<r> b<r>";
  const Span spans[] = {{text.find('a'), text.find('a') + 1}, {text.rfind(' '), text.size()}};
  Encoding encoding;
  std::vector<bool> marks;
  ASSERT_EQ(Load().value().EncodeAndMark(text, spans, encoding, marks), absl::OkStatus());
  EXPECT_EQ(Tokens(text), "Ã© Ã© . Ġa . 90 b 90");
  EXPECT_EQ(marks, (std::vector<bool>{false, false, false, true, false, false, true, true}));
  EXPECT_EQ(Load().value().Decode(encoding.ids), "éé. a.<r>b<r>");
}

TEST_F(TokenizerTest, RefusesByNameWhatItCannotReproduce) {
  const auto refuses = [&](std::string& part, std::string value, std::string_view message) {
    std::swap(part, value);
    EXPECT_TRUE(FailsWith(Load().status(), message));
    std::swap(part, value);
  };
  refuses(model_, R"("type": "Unigram",)", "Unigram");
  refuses(model_, R"("dropout": 0.1,)", "dropout");
  refuses(model_, R"("end_of_word_suffix": "</w>",)", "end_of_word_suffix");
  refuses(top_, R"("normalizer": {"type": "Lowercase"},)", "Lowercase");
  refuses(top_, R"("post_processor": {"type": "BertProcessing"},)", "BertProcessing");
  refuses(pre_tokenizer_, R"({"type": "Whitespace"})", "Whitespace");
  refuses(pre_tokenizer_, absl::StrReplaceAll(kLlama3Split, {{"{1,3}", "{1,3}+"}}), "'}+'");
  refuses(pre_tokenizer_, absl::StrReplaceAll(kLlama3Split, {{"\\\\r", "\\\\h"}}), "'\\h'");
  refuses(merges_, R"(["a x"])", "'a x'");
  refuses(merges_, R"(["a b c"])", "not a pair");
  refuses(merges_, "[7]", "tokenizer.json is not a valid tokenizer file");
  refuses(merges_, "[", "tokenizer.json is not a valid tokenizer file");
}

TEST(PatternTest, SpaceIsUnicodeWhiteSpace) {
  std::string matches;
  const auto collect = [&](std::string_view part, bool is_match) {
    if (is_match) matches += part;
    return absl::OkStatus();
  };
  ASSERT_EQ(Pattern::Compile(R"(\s)").value().Split("\u180e\u0085\x1c\u00a0\u200b\v", collect),
            absl::OkStatus());
  EXPECT_EQ(matches, "\u0085\u00a0\v");
}

}  // namespace
}  // namespace zerod
