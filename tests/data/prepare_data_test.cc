#include "data/prepare_data.h"

#include <sys/stat.h>

#include <algorithm>
#include <functional>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "data/preview.h"
#include "data/token_cache_writer.h"
#include "storage/files.h"
#include "tests/data/data_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using std::string_view_literals::operator""sv;

const fs::path kCacheV1 = SourcePath("tests/fixtures/token_cache_v1.bin");
const fs::path kCacheV2 = SourcePath("tests/fixtures/token_cache_v2.bin");

TEST_F(DataTest, TextIsCutIntoRowsAndItsEndIsKept) {
  EXPECT_EQ(TextRows(dir_.Write("a.txt", "one two three")), (Lines{"one two ", "three$"}));
  EXPECT_EQ(TextRows(dir_.Write("a.txt", "x")), Lines{"x$"});
  // A row of the end token alone would have no target.
  EXPECT_EQ(TextRows(dir_.Write("a.txt", "one two ")), Lines{"one two "});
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

  // A text with its own start token gets no second one.
  EXPECT_EQ(TextRows(dir_.Write("a.txt", "^A")), Lines{"^A$"});
  EXPECT_EQ(MarkedRows(dir_.Write("a.csv", "prompt,completion\n^a,b\na,b")), Lines(2, "^a[b$]"));
  EXPECT_EQ(MarkedRows(dir_.Write("a.csv", "text\n^a\na")), Lines(2, "^[a$]"));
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
  for (int i = 0; i < 100'000; ++i) {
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
      {R"({"body": "hello"})", "the row's keys (body) are not text;"},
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
      {"\x1f\x8b\x08", "is a truncated archive"},
      {"PK\3\4", "is a zip archive"},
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

TEST_F(DataTest, ACacheOfVersion2OpensAndKeepsItsFingerprint) {
  const TokenCache stored = TokenCache::Open(kCacheV2).value();
  ASSERT_EQ(stored.rows(), 1);
  EXPECT_EQ(Marked(stored.Row(0)), "a[b$]|c[d$]");
  request_.pack = true;
  const fs::path same = dir_.Write("a.csv", "prompt,completion\na,b\nc,d\n");
  EXPECT_EQ(Cache(same).fingerprint(), stored.fingerprint());
}

TEST_F(DataTest, ANewerOrTruncatedCacheIsRefused) {
  for (const fs::path& fixture : {kCacheV1, kCacheV2}) {
    std::string bytes = ReadFile(fixture).value();
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_TRUE(FailsWith(TokenCache::Open(dir_.Write("cut", bytes.substr(0, size))).status(),
                            "not a whole token cache", absl::StatusCode::kDataLoss));
    }
    bytes[8] = 3;
    EXPECT_TRUE(FailsWith(TokenCache::Open(dir_.Write("newer", bytes)).status(), "version 3",
                          absl::StatusCode::kFailedPrecondition));
  }
}

// Several batches and windows of packing. Each row's text tells it from all others.
std::string ManyRows(int count, Lines* examples = nullptr) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::string content;
  for (int i = 0; i < count; ++i) {
    std::string answer;
    for (size_t words = 1 + random() % 60; words > 0; --words) answer += " ab";
    absl::StrAppend(&content, R"({"prompt": "q)", i, R"(", "completion": ")", answer, "\"}\n");
    if (examples != nullptr) examples->push_back(absl::StrCat("q", i, "[", answer, "$]"));
  }
  return content;
}

TEST_F(DataTest, PackingFillsTheRowsAndKeepsEachExampleOnce) {
  request_.pack = true;
  Lines expected;
  const TokenCache cache = Cache(dir_.Write("a.jsonl", ManyRows(8000, &expected)));
  Lines examples;
  for (int64_t i = 0; i < cache.rows(); ++i) {
    for (const std::string_view example : absl::StrSplit(Marked(cache.Row(i)), '|')) {
      examples.emplace_back(example);
    }
  }
  EXPECT_EQ(examples[0], expected[0]);
  std::ranges::sort(examples);
  std::ranges::sort(expected);
  EXPECT_TRUE(examples == expected);
  EXPECT_LE(cache.longest_row(), 256);
  EXPECT_GT(cache.tokens(), cache.rows() * 256 * 97 / 100);
  EXPECT_TRUE(prepared_.summary.starts_with("8000 examples packed into")) << prepared_.summary;
}

TEST_F(DataTest, RowsWarningsAndErrorsDoNotDependOnTheThreads) {
  request_.pack = true;
  request_.example_row_tokens = 128;
  const std::string rows = ManyRows(3000);
  const fs::path good = dir_.Write("a.jsonl", rows);
  const fs::path bad = dir_.Write("b.jsonl", absl::StrCat(rows, "{}\n", rows, "[]\n\xff"));
  request_.threads = 1;
  const std::string fingerprint = Cache(good).fingerprint();
  const std::string warnings = warnings_;
  EXPECT_TRUE(Warned(" of 3000 rows)"));
  for (const int threads : {1, 3, 16}) {
    request_.threads = threads;
    EXPECT_EQ(Cache(good).fingerprint(), fingerprint);
    EXPECT_EQ(warnings_, warnings);
    EXPECT_TRUE(FailsWith(Prepare(bad), "b.jsonl:3001: "));
  }
}

TEST_F(DataTest, ProgressRisesToTheEnd) {
  std::vector<double> parts;
  ASSERT_EQ(Prepare(dir_.Write("a.jsonl", ManyRows(5000)),
                    {.on_progress = [&](double part) { parts.push_back(part); }}),
            absl::OkStatus());
  ASSERT_GT(parts.size(), 5);
  EXPECT_TRUE(std::ranges::is_sorted(parts));
  EXPECT_LT(parts.front(), 0.3);
  EXPECT_NEAR(parts.back(), 0.9, 0.1);
}

TEST_F(DataTest, ACacheIsReusedUntilAnythingChanges) {
  const auto reused = [&] {
    EXPECT_EQ(Prepare(dir_ / "data", {.earlier_cache = dir_ / "earlier"}), absl::OkStatus());
    fs::remove(dir_ / "earlier");
    fs::rename(dir_ / "out/cache", dir_ / "earlier");
    return prepared_.reused;
  };
  dir_.Write("data/a.csv", "id,text,other\n1,abc,def\n");
  EXPECT_FALSE(reused());
  const PreparedData first = prepared_;
  EXPECT_TRUE(reused());
  EXPECT_EQ(prepared_.summary, first.summary);
  EXPECT_EQ(prepared_.warnings, first.warnings);
  EXPECT_TRUE(Warned("'id' is not used"));

  const std::function<void()> changes[] = {
      [&] { dir_.Write("data/a.csv", "id,text,other\n1,abd,def\n"); },
      [&] { dir_.Write("data/b.csv", "text,other\nx,y\n"); },
      [&] { request_.columns = {{"text", "other"}}; },
      [&] { request_.pack = true; },
      [&] { request_.example_row_tokens = 3; },
      [&] { request_.eos_token = 10; },
      [&] { dir_.Write("model/tokenizer.json", *ReadFile(dir_ / "model/tokenizer.json") + " "); },
      [&] { AddChatTemplate(); },
      [&] { request_.template_kwargs = R"({"a": 1})"; },
      [&] { dir_.Write("earlier", ReadFile(dir_ / "earlier")->replace(56, 1, "?")); }};
  for (const std::function<void()>& change : changes) {
    change();
    EXPECT_FALSE(reused()) << &change - changes;
    EXPECT_TRUE(reused());
  }
}

TEST_F(DataTest, OnlyAResumedJobKeepsRowsThatOlderRulesMade) {
  // The stored run's cache has the key of these flags, and of the path as it was typed.
  const fs::path run = SourcePath("tests/fixtures/run_0.1");
  const absl::Cleanup go_back = [before = fs::current_path()] { fs::current_path(before); };
  fs::current_path(dir_.path());
  const std::string rows = ReadFile(run / "rows.jsonl").value();
  dir_.Write("rows.jsonl", rows);
  request_ = {.model_dir = run / "model",
              .vocab = 16,
              .eos_token = 0,
              .text_row_tokens = 8,
              .max_row_tokens = 8,
              .example_row_tokens = 8};
  const std::vector<int32_t> other_row = {1, 2};
  TokenCacheWriter writer = TokenCacheWriter::Create(dir_ / "old").value();
  ASSERT_EQ(writer.Add({other_row, other_row}), absl::OkStatus());
  ASSERT_EQ(writer.Finish(TokenCache::Open(run / "out/state/tokens").value().note()),
            absl::OkStatus());
  const std::string old = TokenCache::Open(dir_ / "old").value().fingerprint();

  const auto keeps_old_rows = [&](const std::string& resumed) {
    EXPECT_EQ(Prepare("rows.jsonl", {.earlier_cache = dir_ / "old", .resumed_rows = resumed}),
              absl::OkStatus());
    return TokenCache::Open(dir_ / "out/cache").value().fingerprint() == old;
  };
  EXPECT_FALSE(keeps_old_rows(""));
  EXPECT_TRUE(keeps_old_rows(old));
  EXPECT_TRUE(Warned("keeps the rows that an earlier zerod made"));
  dir_.Write("rows.jsonl", rows + rows);
  EXPECT_FALSE(keeps_old_rows(old));
}

TEST_F(DataTest, APreviewMarksTheFirstExampleAndCountsTheRows) {
  request_.pack = true;
  request_.data = dir_.Write("a.csv", "prompt,completion\n2+2=,4\x1b\nc,d\n");
  DataPreview preview = PreviewData(request_).value();
  EXPECT_EQ(preview.marked_row, "2+2=⟦4\\x1b<|endoftext|>⟧");
  EXPECT_TRUE(preview.exact);
  EXPECT_EQ(preview.rows, 1);
  EXPECT_FALSE(fs::exists(dir_ / "out"));

  const TokenCache cache = Cache(dir_.Write("a.jsonl", ManyRows(25000)));
  preview = PreviewData(request_).value();
  EXPECT_FALSE(preview.exact);
  EXPECT_NEAR(static_cast<double>(preview.rows) / static_cast<double>(cache.rows()), 1, 0.05);

  request_.model_dir = dir_ / "nowhere";
  request_.data = dir_.Write("b.jsonl", R"({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]})");
  EXPECT_EQ(PreviewData(request_).value().marked_row, "1 2 ⟦3⟧");
}

}  // namespace
}  // namespace zerod
