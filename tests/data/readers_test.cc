#include <zlib.h>
#include <zstd.h>

#include <array>
#include <random>
#include <utility>

#include "data/readers/bad_data.h"
#include "storage/files.h"
#include "tests/data/data_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Written by pyarrow, with Snappy, in two row groups. Its three rows have `id`, `text` and
// `messages`, which are those of AParquetFileIsReadWithItsNestedColumns.
const fs::path kParquet = SourcePath("tests/fixtures/rows.parquet");

std::string Gzip(std::string_view text) {
  const TempDir dir;
  gzFile file = gzopen((dir / "a.gz").c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return ReadFile(dir / "a.gz").value();
}

std::string Zstd(std::string_view text) {
  std::string packed(ZSTD_compressBound(text.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), text.data(), text.size(), 1));
  return packed;
}

std::string Utf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char c : ascii) wide.append({c, '\0'});
  return wide;
}

TEST_F(DataTest, EverySpellingOfAFileGivesTheSameRows) {
  const std::string a = R"({"prompt": "a,\"b\"", "completion": "c\nd"})";
  const std::string b = R"({"completion": "}]", "prompt": "e\\"})";
  const std::string indented = "{\n  " + a.substr(1);
  const std::string csv = "prompt,completion\n\"a,\"\"b\"\"\",\"c\nd\"\ne\\,}]\n";
  const std::pair<std::string_view, std::string> files[] = {
      {"a.jsonl", a + "\n" + b + "\n"},
      {"a.jsonl", "\xef\xbb\xbf\r\n" + a + "\r\n\r\n\xef\xbb\xbf" + b},
      {"a.jsonl", Utf16(a + "\r\n" + b)},
      {"a.jsonl", indented + "\n" + b},
      {"a.JSON", a + "\n" + b},
      {"no-extension", a + "\n" + b},
      {"a.json", "[" + a + "," + b + "]"},
      {"a.json", " [\n" + indented + ",\n" + b + ",\n]\n"},
      {"a.json", "[" + a + "]\n[]\n[" + b + "]"},
      {"a.jsonl.gz", Gzip(a + "\n") + Gzip("") + Gzip(b) + std::string(9, '\0')},
      {"a.jsonl.zst", Zstd(a + "\n") + Zstd(b)},
      {"a.jsonl", Gzip(a + "\n" + b)},
      {"a.csv", csv},
      {"a.csv.gz", Gzip(Utf16(csv))},
      {"a.csv", "\r\nPrompt; Completion ;\r\n\"a,\"\"b\"\"\"; \"c\r\nd\";\r\n;;\r\n\r\ne\\; }]"},
      {"a.csv", "sep=;\nprompt;completion\na,\"b\";\"c\nd\"\nprompt;completion\ne\\;}]"},
      {"a.tsv", "completion\tprompt\n\"c\nd\"\ta,\"b\"\n}]\te\\\n"}};
  for (const auto& [name, content] : files) {
    EXPECT_EQ(MarkedRows(dir_.Write(name, content)), (Lines{"a,\"b\"[c\nd$]", "e\\[}]$]"}))
        << content;
    EXPECT_EQ(warnings_, "");
  }
  EXPECT_EQ(MarkedRows(dir_.Write("a.tsv", "text\n\"Hi,\" I said\n")), Lines{"\"[Hi,\" I said$]"});
}

TEST_F(DataTest, RowsSurviveWhereverAPieceOfTheFileEnds) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  // As it is, in JSON, and in CSV.
  const std::string_view marks[][3] = {{"\"", "\\\"", "\"\""}, {"\\", "\\\\", "\\"},
                                       {"\n", "\\n", "\r\n"},  {"}", "}", "}"},
                                       {",", ",", ","},        {"é", "é", "é"}};
  Lines expected;
  std::string json = "[";
  std::string csv = "text\r\n";
  for (int i = 0; i < 20'000; ++i) {
    std::string forms[3];
    for (size_t count = random() % 12; count > 0; --count) {
      const auto& mark = marks[random() % std::size(marks)];
      for (int k = 0; k < 3; ++k) forms[k] += mark[k];
    }
    expected.push_back(absl::StrCat("x[", forms[0], "$]"));
    absl::StrAppend(&json, i > 0 ? "," : "", R"({"text":"x)", forms[1], "\"}");
    absl::StrAppend(&csv, "\"x", forms[2], "\"\r\n");
  }
  EXPECT_TRUE(MarkedRows(dir_.Write("a.json.zst", Zstd(json + "]"))) == expected);
  EXPECT_TRUE(MarkedRows(dir_.Write("a.csv.gz", Gzip(csv))) == expected);
}

TEST_F(DataTest, ATruncatedOrDamagedArchiveIsAnError) {
  for (const std::string& packed : {Gzip("some text\n"), Zstd("some text\n")}) {
    for (size_t size = 4; size < packed.size(); ++size) {
      EXPECT_TRUE(FailsWith(Prepare(dir_.Write("a", packed.substr(0, size))), "truncated archive"));
      EXPECT_TRUE(
          FailsWith(Prepare(dir_.Write("a", packed + packed.substr(0, size))), "truncated"));
    }
    EXPECT_TRUE(FailsWith(Prepare(dir_.Write("a", packed + "and more text")), "is damaged"));
  }
}

TEST_F(DataTest, ABrokenFileIsNamedWithItsPlace) {
  const std::string row = R"({"text": "a"})";
  std::string wide = "{";
  for (size_t i = 0; i <= kMaxRowKeys; ++i) absl::StrAppend(&wide, "\"", i, "\":0,");
  const std::array<std::string, 3> cases[] = {
      {"a.json", "[" + row + ",\n" + row, "a.json:2: the file ends before the ]"},
      {"a.json", "[" + row + ", {}]", "a.json:1, row 2: the row's keys (none)"},
      {"a.json", "[\n{\n\"text\":\n'a'}]", "a.json:4: not valid JSON, at column 1"},
      {"a.json", "[" + row + ",\n{\"text\": \"a", "a.json:2: not valid JSON"},
      {"a.json", R"(["a", "b"])", "a.json:1: a JSON string is not a row"},
      {"a.jsonl", R"({"text": "a",})", "a comma is left over"},
      {"a.jsonl", row + row, "a.jsonl:1: not valid JSON, at column 14: something follows"},
      {"a.jsonl", R"({"text": "\ud83d"})", "half of a character"},
      {"a.jsonl", row + "\n{\"a\": " + std::string(100'000, '['), "a.jsonl:2: the row is nested"},
      {"a.jsonl", wide, "more than the limit of 10000 keys"},
      {"a.csv", "text\n\"a\nb\"\nc,d\n", "a.csv:4: the row has 2 fields, but the header"},
      {"a.csv", "prompt,completion\na\n", "a.csv:2: the row has 1 fields"},
      {"a.csv", "text\na\n\"b\nc\n", "a.csv:3: a field's quote is not closed"},
      {"a.csv", "text\n\"a\"b\n", "a.csv:2: a field's quote is not closed"},
      {"a.csv", "text,text\na,b\n", "a.csv:1: the header names the column 'text' twice"},
      {"a.csv", "q,a\n1,2\n", "a.csv:2: the row's keys (q, a) are not"},
      {"a.csv", "text\n", "holds no text and no rows"},
      {"a.parquet", "text\n", "a.parquet: cannot be read as Parquet"},
      {"a.parquet", ReadFile(kParquet)->substr(0, 500), "a.parquet: cannot be read as Parquet"},
      {"a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"}};
  for (const auto& [name, content, problem] : cases) {
    EXPECT_TRUE(FailsWith(Prepare(dir_.Write(name, content)), problem));
  }
}

TEST_F(DataTest, ARowOverTheSizeLimitIsRefused) {
  const std::string endless = Zstd(std::string(kMaxRowBytes + (1 << 20), 'a'));
  EXPECT_TRUE(FailsWith(Prepare(dir_.Write("a.jsonl", Zstd("\n{\"text\": \"") + endless)),
                        "a.jsonl:2: the row is larger than the limit of 64 MiB"));
  EXPECT_TRUE(FailsWith(Prepare(dir_.Write("a.csv", Zstd("text\n\"") + endless)),
                        "a.csv:2: the row is larger than the limit of 64 MiB"));
}

TEST_F(DataTest, AParquetFileIsReadWithItsNestedColumns) {
  AddChatTemplate();
  const fs::path file = dir_.Write("no-extension", ReadFile(kParquet).value());
  EXPECT_EQ(MarkedRows(file), (Lines{"user: a$assistant: [b$]", "user: \"c\"$assistant: [é\n$]",
                                     "user: e$assistant: [{\"name\": \"f\"}$]"}));
  EXPECT_TRUE(Warned("no-extension, row 1 and 2 more: the key 'id' is not used"));
  request_.columns = {{"prompt", "text"}, {"completion", "id"}};
  EXPECT_EQ(MarkedRows(file), (Lines{"one[1$]", "two[2$]", "three[3$]"}));
  request_.columns = {{"text", "messages"}};
  EXPECT_TRUE(FailsWith(Prepare(file), "no-extension, row 1: messages must be a string"));
}

// Written by Arrow. Each `content` and `tools` have Arrow's JSON type, and `weight` is 1 and then
// 0.
TEST_F(DataTest, ArrowsJsonTypeIsReadAsTheValueThatItHolds) {
  AddChatTemplate();
  EXPECT_EQ(MarkedRows(SourcePath("tests/fixtures/json_type.parquet")),
            Lines{"tools: [{\"name\": \"f\"}];user: u$assistant: [\"a\"\nb$]"});
  EXPECT_TRUE(Warned("row 2: skipped: it is marked"));
}

TEST_F(DataTest, AGlobNamesEachFileOnceInOrder) {
  for (const char* name : {"b.txt", "a.txt", "c.md", ".h.txt", "x/d.txt", "x/y/e.txt", "[a].txt"}) {
    dir_.Write(fs::path("d") / name, fs::path(name).stem().native());
  }
  fs::create_directory_symlink("..", dir_ / "d/x/loop");
  request_.text_row_tokens = 64;
  EXPECT_EQ(TextRows(dir_ / "d/?.txt"), Lines{"a$b$"});
  EXPECT_EQ(TextRows(dir_ / "d/**/[a-e].txt"), Lines{"a$b$d$e$"});
  EXPECT_EQ(TextRows(dir_ / "d/*/y"), Lines{"e$"});
  EXPECT_EQ(TextRows(dir_ / "d/[a].txt"), Lines{"[a]$"});
  EXPECT_TRUE(FailsWith(Prepare(dir_ / "d/*.csv"), "no file matches"));
}

TEST_F(DataTest, ADatasetsFolderGivesOnlyTheRowsOfItsSplit) {
  dir_.Write("set/README.md", "---\nlicense: mit\n---\nAbout");
  dir_.Write("set/dataset_infos.json", R"({"default": {}})");
  dir_.Write("set/stats.json", "{\n\"rows\": 3\n}");
  dir_.Write("set/convert.py", "print()");
  dir_.Write("set/data/train-00001-of-00002.jsonl.gz", Gzip(R"({"text": "two"})"));
  dir_.Write("set/data/train-00000-of-00002.csv", "text\none");
  dir_.Write("set/data/test-00000-of-00001.jsonl", R"({"text": "test"})");
  EXPECT_EQ(TextRows(dir_ / "set"), (Lines{"one$", "two$"}));
  EXPECT_TRUE(Warned("README.md and 2 more: skipped: it describes the data"));
  EXPECT_TRUE(Warned("convert.py: skipped"));
  EXPECT_TRUE(Warned("test-00000-of-00001.jsonl: skipped: not of the train split"));
  request_.held_out = true;
  EXPECT_EQ(TextRows(dir_ / "set"), Lines{"test$"});
  dir_.Write("set/data/validation.jsonl", R"({"text": "valid"})");
  EXPECT_EQ(TextRows(dir_ / "set"), Lines{"valid$"});

  dir_.Write("plain/README.md", "---\npretty_name: P\n---\nAbout");
  dir_.Write("plain/a.txt", "A");
  EXPECT_EQ(TextRows(dir_ / "plain"), Lines{"A$"});
}

TEST_F(DataTest, AReadmeIsNeverTrainedOnInPlaceOfUnusableData) {
  const std::array<std::string, 3> cases[] = {
      {"qa.csv", "question,answer\na,b", "qa.csv:2: the row's keys (question, answer)"},
      {"a.jsonl.xz", "\xfd\x37zXZ", "skipped: an xz archive"},
      {"data-00000.arrow", "\xff\xff\xff\xff\1\1", "cannot be read as Parquet or Arrow"},
      {"a.jsonl", "PK\3\4", "a.jsonl is a zip archive"}};
  for (const auto& [name, content, problem] : cases) {
    fs::remove_all(dir_ / "set");
    dir_.Write("set/README.md", "About");
    dir_.Write("set/" + name, content);
    EXPECT_TRUE(FailsWith(Prepare(dir_ / "set"), problem));
  }
}

TEST_F(DataTest, ATreeOfTextKeepsItsReadmeAndItsOtherJson) {
  request_.text_row_tokens = 64;
  dir_.Write("docs/README.md", "R");
  dir_.Write("docs/package.json", R"({"a":1})");
  dir_.Write("docs/test.md", "T");
  dir_.Write("docs/train.md", "U");
  EXPECT_EQ(TextRows(dir_ / "docs"), Lines{R"(R${"a":1}$T$U$)"});
  EXPECT_TRUE(Warned("package.json: read as plain text"));
}

TEST_F(DataTest, TheFormatMayBeGiven) {
  request_.text_row_tokens = 64;
  const fs::path file = dir_.Write("a.txt", R"({"text":"a"})");
  EXPECT_EQ(TextRows(file), Lines{R"({"text":"a"}$)"});
  EXPECT_TRUE(Warned("--data-format json"));
  TextRows(dir_.Write("b.txt", Utf16("instruction\toutput\r\na\tb")));
  EXPECT_TRUE(Warned("--data-format tsv"));
  TextRows(dir_.Write("b.txt", "\"id\";\"Text\"\n1;a"));
  EXPECT_TRUE(Warned("--data-format csv"));
  TextRows(dir_.Write("b.txt", "Some text, and more\nof it"));
  EXPECT_EQ(warnings_, "");
  request_.format = DataFormat::kJson;
  EXPECT_EQ(TextRows(file), Lines{"a$"});
  request_.format = DataFormat::kText;
  EXPECT_EQ(TextRows(dir_.Write("a.csv", "text\na")), Lines{"text\na$"});
}

}  // namespace
}  // namespace zerod
