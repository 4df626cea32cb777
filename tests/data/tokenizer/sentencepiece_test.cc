// SentencePiece-style tokenizers, and the files beside tokenizer.json.

#include <gtest/gtest.h>

#include <thread>

#include "absl/strings/str_cat.h"
#include "data/tokenizer/tokenizer.h"
#include "tests/data/tokenizer/cuts.h"
#include "tests/data/tokenizer/tokenizer_fixture.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

constexpr std::string_view kPrependAndReplace = R"("normalizer": {"type": "Sequence",
    "normalizers": [{"type": "Prepend", "prepend": "▁"},
                    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";

std::string Metaspace(std::string_view scheme, bool split = false) {
  return absl::StrCat(R"("pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": )",
                      split ? "true" : "false", R"(, "prepend_scheme": ")", scheme, "\"}");
}

class SentencePieceTest : public TokenizerFixture {
 protected:
  SentencePieceTest()
      : TokenizerFixture("<unk> <s> </s> <0x0A> <0xC3> <0xA9> ▁ a b . ▁a ab ▁ab ▁▁ .▁") {}

  absl::StatusOr<Tokenizer> Load() override {
    dir_.Write("tokenizer.json", absl::StrCat("{", stages_, R"(,
        "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
        "post_processor": {"type": "TemplateProcessing",
          "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
          "special_tokens": {"<s>": {"ids": [1]}}},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "fuse_unk": )",
                                              fuse_ ? "true" : "false", R"(,
          "merges": ["▁ a", "a b", "▁a b", "▁ ▁", ". ▁"], "vocab": {)",
                                              Vocab(), "}}}"));
    return Tokenizer::LoadFolder(dir_.path());
  }

  std::string stages_{kPrependAndReplace};
  bool fuse_ = true;
};

TEST_F(SentencePieceTest, EachLayoutPutsTheFirstSpaceInItsOwnPlaces) {
  EXPECT_EQ(Tokens("ab<s>ab<s> ab"), "▁ab <s> ▁ab <s> ▁ ▁ab");
  stages_ = Metaspace("always");
  EXPECT_EQ(Tokens("ab<s>ab<s> ab"), "▁ab <s> ▁ab <s> ▁ab");
  stages_ = Metaspace("first");
  EXPECT_EQ(Tokens("ab<s>ab<s> ab"), "▁ab <s> ab <s> ▁ab");
  EXPECT_EQ(Tokens("<s>ab"), "<s> ab");
  stages_ = Metaspace("never");
  EXPECT_EQ(Tokens("ab ab"), "ab ▁ab");
  EXPECT_EQ(Tokens(""), "");
}

TEST_F(SentencePieceTest, MergesCrossSpacesUnlessMetaspaceSplits) {
  stages_ = Metaspace("never");
  EXPECT_EQ(Tokens("b. b  b"), "b .▁ b ▁▁ b");
  stages_ = Metaspace("never", /*split=*/true);
  EXPECT_EQ(Tokens("b. b  b"), "b . ▁ b ▁ ▁ b");
}

TEST_F(SentencePieceTest, AnUnknownCharacterBecomesItsBytesOrElseTheUnknownToken) {
  EXPECT_EQ(Tokens("aé\n"), "▁a <0xC3> <0xA9> <0x0A>");
  EXPECT_EQ(lost_bytes_, 0);
  EXPECT_EQ(Tokens("aüxb"), "▁a <unk> b");
  EXPECT_EQ(lost_bytes_, 3);
  EXPECT_EQ(Tokens(std::string(200, 'x')), "▁ <unk>");
  fuse_ = false;
  EXPECT_EQ(Tokens("aüxb"), "▁a <unk> <unk> b");
}

TEST_F(SentencePieceTest, ADocumentHasItsStartTokenAndDecodesToItsText) {
  const Tokenizer tokenizer = Load().value();
  Encoding encoding;
  ASSERT_EQ(tokenizer.EncodeDocument("ab. é\n", encoding), absl::OkStatus());
  encoding.ids.push_back(77);
  EXPECT_EQ(tokenizer.Decode(encoding.ids), "<s> ab. é\n<token 77>");
}

TEST_F(SentencePieceTest, CutsChangeNoToken) {
  const std::string_view parts[] = {"a", "b", "ab", " ", "  ", "\n", ".", "é", "x", "<s>"};
  for (const std::string& stages : {std::string(kPrependAndReplace), Metaspace("first"),
                                    Metaspace("always"), Metaspace("always", /*split=*/true)}) {
    stages_ = stages;
    EXPECT_TRUE(CutsChangeNothing(Load().value(), parts)) << stages;
  }
}

TEST_F(SentencePieceTest, ThreadsThatShareATokenizerGetTheTokensOfALongText) {
  std::string text = "ab";
  for (int i = 1; i < 200'000; ++i) text += " ab";
  const Tokenizer tokenizer = Load().value();
  std::vector<Encoding> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (Encoding& result : results) {
    threads.emplace_back([&] { EXPECT_EQ(tokenizer.Encode(text, result), absl::OkStatus()); });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Encoding& result : results) EXPECT_TRUE(result.ids == std::vector(200'000, 12));
}

TEST_F(SentencePieceTest, TheLlamaClassTakesTheFirstSpaceFromTheSettings) {
  const auto with = [&](std::string_view settings) {
    dir_.Write("tokenizer_config.json",
               absl::StrCat(R"({"tokenizer_class": "LlamaTokenizerFast")", settings, "}"));
    return Tokens("ab</s>ab");
  };
  EXPECT_EQ(with(""), "▁ab </s> ab");
  EXPECT_EQ(with(R"(, "legacy": true)"), "▁ab </s> ▁ab");
  EXPECT_EQ(with(R"(, "add_prefix_space": false)"), "ab </s> ab");
  dir_.Write("config.json", R"({"model_type": "mistral"})");
  EXPECT_EQ(with(R"(, "add_prefix_space": false, "eos_token": "</s>")"), "▁ab </s> ▁ab");
}

TEST_F(SentencePieceTest, TheSettingsAddTokensAndChangeTheirOptions) {
  stages_ = Metaspace("never");
  EXPECT_EQ(Load().value().eos_id(), std::nullopt);
  dir_.Write("special_tokens_map.json", R"({"eos_token": {"content": "</s>"}})");
  EXPECT_EQ(Load().value().eos_id(), 2);
  dir_.Write("tokenizer_config.json", R"({"eos_token": "<end>", "pad_token": "<pad>",
      "added_tokens_decoder": {"1": {"content": "<s>", "rstrip": true}, "15": {"content": "<end>"},
        "40": {"content": "ab"}}})");
  EXPECT_EQ(Load().value().eos_id(), 15);
  EXPECT_EQ(Tokens("<s> b<end><pad> ab"), "<s> b 15 16 ▁ ab");
}

TEST_F(SentencePieceTest, SaysWhatIsWrongWithAFolder) {
  const auto load = [&] { return Tokenizer::LoadFolder(dir_.path()).status(); };
  EXPECT_TRUE(FailsWith(load(), "has no tokenizer.json"));
  dir_.Write("vocab.json", "{}");
  EXPECT_TRUE(FailsWith(load(), "has vocab.json but no tokenizer.json"));
  dir_.Write("tokenizer.model", "");
  EXPECT_TRUE(FailsWith(load(), "has tokenizer.model but no tokenizer.json"));
  dir_.Write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n");
  EXPECT_TRUE(FailsWith(load(), "LFS"));
  stages_ = Metaspace("sometimes");
  EXPECT_TRUE(FailsWith(Load().status(), "prepend_scheme sometimes"));
  dir_.Write("tokenizer_config.json", R"({"split_special_tokens": true})");
  EXPECT_TRUE(FailsWith(load(), "tokenizer_config.json: split_special_tokens"));
  dir_.Write("tokenizer_config.json", "[]");
  EXPECT_TRUE(FailsWith(load(), "tokenizer_config.json is not a valid"));
}

}  // namespace
}  // namespace zerod
