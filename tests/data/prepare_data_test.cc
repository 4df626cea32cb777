#include "worker/data/prepare_data.h"

#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "tests/support/fails_with.h"
#include "tests/support/model_fixture.h"
#include "tests/support/temp_dir.h"
#include "worker/data/token_cache.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using std::string_view_literals::operator""sv;
using Lines = std::vector<std::string>;

const fs::path kCacheV1 = ZEROD_SOURCE_DIR "/tests/fixtures/token_cache_v1.bin";

Lines RowsOf(const TokenCache& cache) {
  Lines rows;
  for (int64_t i = 0; i < cache.rows(); ++i) {
    rows.push_back(absl::StrCat(absl::StrJoin(cache.Row(i).ids, " "), " | ",
                                absl::StrJoin(cache.Row(i).labels, " ")));
  }
  return rows;
}

class DataTest : public testing::Test {
 protected:
  absl::Status Prepare(const fs::path& data) {
    request_.data = data;
    ZEROD_ASSIGN_OR_RETURN(const Lines warnings, PrepareData(request_, dir_ / "out/cache"));
    warnings_ = absl::StrJoin(warnings, "\n");
    return absl::OkStatus();
  }

  TokenCache Cache(const fs::path& data) {
    EXPECT_EQ(Prepare(data), absl::OkStatus());
    return TokenCache::Open(dir_ / "out/cache").value();
  }

  // The fixture's tokens are bytes, so rows can be read as text. The end of a text shows as $.
  Lines TextRows(const fs::path& data) {
    const TokenCache cache = Cache(data);
    Lines rows(cache.rows());
    for (int64_t i = 0; i < cache.rows(); ++i) {
      for (const int32_t id : cache.Row(i).labels) rows[i] += id == 256 ? '$' : id;
    }
    return rows;
  }

  Lines JsonRows(std::string_view content) { return RowsOf(Cache(dir_.Write("a.jsonl", content))); }

  TempDir dir_;
  DataRequest request_{.model_dir = ModelFixture::Gpt2().Write(dir_ / "model"),
                       .vocab = 257,
                       .eos_token = 256,
                       .text_row_tokens = 8,
                       .max_row_tokens = 4};
  std::string warnings_;
};

TEST_F(DataTest, TextIsCutIntoRowsAndItsEndIsKept) {
  EXPECT_EQ(TextRows(dir_.Write("a.txt", "one two three")), (Lines{"one two ", "three$"}));
  EXPECT_EQ(TextRows(dir_.Write("a.txt", "x")), Lines{"x$"});
  EXPECT_EQ(warnings_, "");
}

TEST_F(DataTest, AFolderIsReadInOrderWithoutHiddenOrBinaryFiles) {
  dir_.Write("docs/c.md", "C");
  dir_.Write("docs/b/z.md", "BZ");
  dir_.Write("docs/a", "A");
  dir_.Write("docs/empty.md", "");
  dir_.Write("docs/.git/config", "hidden");
  dir_.Write("docs/logo.png", "\x89PNG\r\n");
  fs::create_directory_symlink("..", dir_ / "docs/b/loop");
  ASSERT_EQ(mkfifo((dir_ / "docs/pipe").c_str(), 0600), 0);
  EXPECT_EQ(TextRows(dir_ / "docs"), Lines{"A$BZ$C$"});
  EXPECT_TRUE(absl::StrContains(warnings_, "logo.png: skipped: a picture")) << warnings_;
  EXPECT_TRUE(absl::StrContains(warnings_, "pipe: skipped")) << warnings_;
}

TEST_F(DataTest, TheTokenizersTemplateSurroundsEachFile) {
  const std::string json = ReadFile(dir_ / "model/tokenizer.json").value();
  dir_.Write("model/tokenizer.json", R"({"post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "b"}}, {"Sequence": {}}, {"SpecialToken": {"id": "e"}}],
      "special_tokens": {"b": {"ids": [94]}, "e": {"ids": [256]}}},)" +
                                         json.substr(1));
  dir_.Write("docs/a", "A");
  dir_.Write("docs/b", "B");
  EXPECT_EQ(TextRows(dir_ / "docs"), Lines{"^A$^B$"});
}

TEST_F(DataTest, EncodingsAndLineEndsDoNotMatter) {
  request_.text_row_tokens = 64;
  for (const std::string_view content :
       {"ab\n😀"sv,
        "\xef\xbb\xbf"
        "ab\r\n😀"sv,
        "ab\r😀"sv,
        "\xff\xfe"
        "a\0b\0\r\0\n\0\x3d\xd8\0\xde"sv,
        "a\0b\0\n\0\x3d\xd8\0\xde"sv, "\xfe\xff\0a\0b\0\n\xd8\x3d\xde\0"sv,
        "\0a\0b\0\n\xd8\x3d\xde\0"sv, "\xff\xfe\0\0a\0\0\0b\0\0\0\n\0\0\0\0\xf6\1\0"sv}) {
    EXPECT_EQ(TextRows(dir_.Write("a.txt", content)), Lines{"ab\n😀$"});
  }
}

TEST_F(DataTest, NothingIsLostWhereALargeFileIsReadInPieces) {
  // 7 bytes, so that the pieces end at each place in it.
  std::string content;
  std::string expected;
  for (int i = 0; i < 1'100'000; ++i) {
    content += "😀 \r\n";
    expected += "😀 \n";
  }
  request_.text_row_tokens = 4096;
  EXPECT_TRUE(absl::StrJoin(TextRows(dir_.Write("a.txt", content)), "") == expected + "$");

  content.clear();
  for (int i = 0; i < 100'000; ++i) absl::StrAppend(&content, "{\"input_ids\": [1, 2]}\n");
  EXPECT_TRUE(JsonRows(content) == Lines(100'000, "1 2 | 1 2"));
}

TEST_F(DataTest, JsonRowsAreUsedAsTheyAreAndNeedNoTokenizer) {
  request_.model_dir = dir_ / "nowhere";
  const std::string_view content =
      "\xef\xbb\xbf{\"input_ids\": [5, 6.0, 7], \"labels\": [-100, -100, 9]}\r\n \r\n"
      "{\"input_ids\": [1, 2], \"labels\": null}";
  EXPECT_EQ(JsonRows(content), (Lines{"5 6 7 | -100 -100 9", "1 2 | 1 2"}));
  EXPECT_EQ(warnings_, "");
  const TokenCache cache = Cache(dir_.Write("no-extension", content));
  EXPECT_EQ(cache.CountTargets(0), 1);
  EXPECT_EQ(cache.CountTargets(1), 1);
  EXPECT_EQ(cache.tokens(), 5);
  EXPECT_EQ(cache.longest_row(), 3);
}

TEST_F(DataTest, MaskedPaddingIsRemovedBeforeALongRowIsCut) {
  EXPECT_EQ(JsonRows(R"({"input_ids": [0, 0, 0, 1, 2, 0], "attention_mask": [0, 0, 0, 1, 1, 0]}
                        {"input_ids": [1, 2, 3, 4, 5], "position_ids": []}
                        {"input_ids": [1, 2, 3, 4, 5, 6]})"),
            (Lines{"1 2 | 1 2", "1 2 3 4 | 1 2 3 4", "1 2 3 4 | 1 2 3 4"}));
  EXPECT_TRUE(absl::StrContains(warnings_, "a.jsonl:2 and 1 more: cut short to 4")) << warnings_;
  EXPECT_TRUE(absl::StrContains(warnings_, "'position_ids' is not used")) << warnings_;
}

TEST_F(DataTest, ABadRowIsNamedByFileAndLine) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"text": "hello"})", "the row has no input_ids (other keys: text)"},
      {R"({"input_ids": [1, 257]})", "input_ids[1] is 257"},
      {R"({"input_ids": [-100]})", "input_ids[0] is -100"},
      {R"({"input_ids": [4294967297]})", "input_ids[0] is 4.29497e+09"},
      {R"({"input_ids": [1.5]})", "input_ids[0] is 1.5"},
      {R"({"input_ids": [1e999]})", "a number is too large"},
      {R"({"input_ids": [[1, 2]]})", "input_ids[0] must be a whole number"},
      {R"({"input_ids": "1 2"})", "input_ids must be a list"},
      {R"({"input_ids": []})", "input_ids is empty"},
      {R"({"input_ids": [1, 2], "labels": [1]})", "labels has 1 entries, but input_ids has 2"},
      {R"({"input_ids": [1, 2], "labels": [1, -1]})", "labels[1] is -1"},
      {R"({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]})", "attention_mask must be one"},
      {R"({"input_ids": [1, 2], "attention_mask": [1, 2]})", "attention_mask must be one"},
      {R"({"input_ids": [1], "attention_mask": [0]})", "attention_mask hides the whole row"},
      {R"({"input_ids": [1, )", "not valid JSON"},
      {"[1, 2]", "a JSON array is not a row"}};
  for (const auto& [line, problem] : cases) {
    const fs::path file = dir_.Write("a.jsonl", absl::StrCat("{\"input_ids\": [1, 2]}\n\n", line));
    EXPECT_TRUE(FailsWith(Prepare(file), absl::StrCat("a.jsonl:3: ", problem)));
  }
  EXPECT_TRUE(fs::is_empty(dir_ / "out"));
}

TEST_F(DataTest, UnusableDataIsRefusedWithItsCause) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"", "holds no text"},
      {"\x1f\x8b\x08", "is a gzip archive"},
      {"\x0b\0\x20\0\x41\0\2\0"sv, "is a binary file"},
      {"ok\ncaf\xe9 au lait", "data:2: byte 6 of the file is not valid UTF-8"},
      {"cut \xf0\x9f", "not valid UTF-8"},
      {"\xff\xfe"
       "a\0\x3d\xd8"sv,
       "not valid UTF-16"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {R"({"input_ids": [1, 2], "labels": [1, -100]})", "nothing to predict"}};
  for (const auto& [content, problem] : cases) {
    EXPECT_TRUE(FailsWith(Prepare(dir_.Write("data", content)), problem));
  }
  EXPECT_TRUE(FailsWith(Prepare(dir_ / "typo"), "there is no file or folder"));
  request_.vocab = 100;
  EXPECT_TRUE(FailsWith(Prepare(dir_.Write("data", "az")), "token 122 is outside"));
  request_.model_dir = dir_.path();
  EXPECT_TRUE(FailsWith(Prepare(dir_ / "data"), "has no tokenizer.json"));
}

TEST_F(DataTest, TheFingerprintDependsOnTheRowsAlone) {
  const auto of = [&](std::string_view text) { return Cache(dir_.Write("a", text)).fingerprint(); };
  const std::string fingerprint = of("abc");
  EXPECT_EQ(of(R"({"input_ids": [97, 98, 99, 256], "labels": [97, 98, 99, 256]})"), fingerprint);
  EXPECT_NE(of(R"({"input_ids": [97, 98, 99, 256], "labels": [97, 98, 99, -100]})"), fingerprint);
  EXPECT_NE(of("{\"input_ids\": [97, 98]}\n{\"input_ids\": [99, 256]}"), fingerprint);
}

TEST_F(DataTest, ACacheOfVersion1OpensAndKeepsItsFingerprint) {
  const TokenCache stored = TokenCache::Open(kCacheV1).value();
  EXPECT_EQ(RowsOf(stored), (Lines{"1 2 3 | 1 2 3", "4 5 | -100 6"}));
  const fs::path same = dir_.Write("a.jsonl", R"({"input_ids": [1, 2, 3]}
                                                 {"input_ids": [4, 5], "labels": [-100, 6]})");
  EXPECT_EQ(Cache(same).fingerprint(), stored.fingerprint());
}

TEST_F(DataTest, ANewerOrTruncatedCacheIsRefused) {
  std::string bytes = ReadFile(kCacheV1).value();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(FailsWith(TokenCache::Open(dir_.Write("cut", bytes.substr(0, size))).status(),
                          "not a whole token cache", absl::StatusCode::kDataLoss));
  }
  bytes[8] = 3;
  EXPECT_TRUE(FailsWith(TokenCache::Open(dir_.Write("newer", bytes)).status(), "version 3",
                        absl::StatusCode::kFailedPrecondition));
}

}  // namespace
}  // namespace zerod
