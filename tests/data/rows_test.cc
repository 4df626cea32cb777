#include <utility>

#include "data/rows/row_shapes.h"
#include "tests/data/data_fixture.h"

namespace zerod {
namespace {

class RowsTest : public DataTest {
 protected:
  Lines Rows(std::string_view content) { return MarkedRows(dir_.Write("a.jsonl", content)); }
  absl::Status Try(std::string_view content) { return Prepare(dir_.Write("a.jsonl", content)); }
};

TEST_F(RowsTest, OnlyAnswersAreTargets) {
  EXPECT_EQ(Rows(R"({"text": "abc"}
                    {"prompt": "2+2=", "completion": 4}
                    {"prompt": "[1]", "response": "b", "text": null})"),
            (Lines{"a[bc$]", "2+2=[4$]", "[1][b$]"}));
  EXPECT_EQ(warnings_, "");
  EXPECT_EQ(Rows(R"({"prompt": null, "completion": "ab"})"), Lines{"a[b$]"});
  EXPECT_TRUE(Warned("a.jsonl:1: its prompt is empty"));
}

TEST_F(RowsTest, ATokenThatSpansPromptAndCompletionIsATarget) {
  dir_.Write("model/tokenizer.json",
             R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"type": "BPE", "vocab": {"a": 0, "Ġ": 1, "b": 2, "Ġb": 3}, "merges": ["Ġ b"]}})");
  EXPECT_EQ(JsonRows(R"({"prompt": "a ", "completion": "b"})"), Lines{"0 3 256 | -100 3 256"});
}

TEST_F(RowsTest, InstructionsGoThroughTheTemplateIfThereIsOne) {
  const std::string_view rows = R"({"instruction": "i", "input": "x", "output": "o", "text": "all"}
      {"instruction": "i", "input": NaN, "output": "o", "system": "s", "history": [["q", "a"]]})";
  EXPECT_EQ(Rows(rows), (Lines{"### Instruction:\ni\n\n### Input:\nx\n\n### Response:\n[o$]",
                               "s\n\n### Instruction:\nq\n\n### Response:\n[a$]"
                               "\n\n### Instruction:\ni\n\n### Response:\n[o$]"}));
  EXPECT_TRUE(Warned("a.jsonl:1: the key 'text' is not used"));
  AddChatTemplate();
  EXPECT_EQ(Rows(rows), (Lines{"user: i\n\nx$assistant: [o$]",
                               "system: s$user: q$assistant: [a$]user: i$assistant: [o$]"}));
}

TEST_F(RowsTest, EverySpellingOfAChatGivesTheSameRow) {
  AddChatTemplate();
  for (
      const char* row :
      {R"({"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "uv"}, )"
       R"({"role": "assistant", "content": "a", "tool_calls": null}], "tools": []})",
       R"({"system": "s", "conversations": [{"from": "human", "value": "uv"}, )"
       R"({"from": "gpt", "value": "a"}], "tools": ""})",
       R"({"system": "s", "messages": [{"role": "User", "content": [{"type": "text", "text": "u"}, )"
       R"({"type": "text", "text": "v"}]}, {"role": "assistant", "content": "a", "weight": 1}]})",
       R"({"system": "s", "prompt": [{"role": "user", "content": "uv"}], )"
       R"("completion": "[{\"role\": \"assistant\", \"content\": \"a\"}]"})"}) {
    EXPECT_EQ(Rows(row), Lines{"system: s$user: uv$assistant: [a$]"}) << row;
    EXPECT_EQ(warnings_, "");
  }
}

TEST_F(RowsTest, AnswersInAPromptOrOfWeightZeroAreNotTargets) {
  AddChatTemplate();
  const std::string_view user = R"({"role": "user", "content": "u"})";
  const std::string_view answer = R"({"role": "assistant", "content": "a")";
  EXPECT_EQ(Rows(absl::StrCat(R"({"prompt": [)", user, ",", answer, "},", user,
                              R"(], "completion": [)", answer, "}]}\n", R"({"messages": [)", user,
                              ",", answer, R"(, "weight": 0},)", user, ",", answer, "}]}")),
            Lines(2, "user: u$assistant: a$user: u$assistant: [a$]"));
}

TEST_F(RowsTest, ToolsAndTheirCallsReachTheTemplateAsObjects) {
  AddChatTemplate();
  EXPECT_EQ(
      Rows(
          R"({"tools": [{"z": 1, "a": 2}], "messages": [{"role": "user", "content": "u"}, )"
          R"({"role": "assistant", "content": null, "tool_calls": [{"function": )"
          R"({"name": "f", "arguments": "{\"x\": 1}"}}]}, {"role": "tool", "content": "t"}]})"
          "\n"
          R"({"tools": "[{\"z\": 1, \"a\": 2}]", "conversations": [{"from": "human", "value": "u"}, )"
          R"({"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"}, )"
          R"({"from": "observation", "value": "t"}]})"),
      Lines(2, R"(tools: [{"z": 1, "a": 2}];user: u$assistant: )"
               R"([{"name": "f", "arguments": {"x": 1}}$]tool: t$)"));
}

TEST_F(RowsTest, ATemplateMayBeGivenForAModelWithNone) {
  const std::string_view row =
      R"({"messages": [{"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}]})";
  EXPECT_TRUE(FailsWith(Try(row), "--chat-template"));
  AddChatTemplate();
  request_.chat_template = dir_ / "own.jinja";
  std::filesystem::rename(dir_ / "model/chat_template.jinja", request_.chat_template);
  EXPECT_EQ(Rows(row), Lines{"user: u$assistant: [a$]"});
}

TEST_F(RowsTest, FlagsNameOtherColumns) {
  const std::string_view row = R"({"q": "x", "a": "y", "text": "t", "input": "i"})";
  request_.columns = {{"prompt", "q"}, {"completion", "a"}};
  EXPECT_EQ(Rows(row), Lines{"x[y$]"});
  request_.columns = {{"text", "a"}};
  EXPECT_EQ(Rows(row), Lines{"y[$]"});
  request_.columns = {{"instruction", "input"}, {"output", "a"}};
  EXPECT_EQ(Rows(row), Lines{"### Instruction:\ni\n\n### Response:\n[y$]"});
  request_.columns = {{"prompt", "q"}};
  EXPECT_TRUE(FailsWith(Try(row), "the row has no 'completion' (its keys: q, a, text, input)"));
  request_.columns = {{"text", "typo"}};
  EXPECT_TRUE(FailsWith(Try(row), "a.jsonl:1: the row has no 'typo'"));
  EXPECT_TRUE(FailsWith(Prepare(dir_.Write("a.txt", "words")), "is plain text"));
  EXPECT_TRUE(FailsWith(CheckColumnNames({{"prompt", "q"}, {"output", "a"}}), "different kinds"));
}

TEST_F(RowsTest, OverlongAndEmptyRowsAreCounted) {
  request_.example_row_tokens = 4;
  EXPECT_EQ(Rows(R"({"prompt": "ab", "completion": "cde"}
                    {"prompt": "abcd", "completion": "e"}
                    {"prompt": "abcde", "completion": "f"}
                    {"text": "abcdef"}
                    {"text": ""}
                    {"prompt": "a", "completion": null}
                    {"messages": [{"role": "user", "content": "u"}]})"),
            (Lines{"ab[cd]", "a[bcd]", "e[f$]"}));
  EXPECT_TRUE(Warned("a.jsonl:1: too long, and cut short to --seq-len 4 (1 of 7 rows)"));
  EXPECT_TRUE(
      Warned(":2 and 1 more: skipped: too long, with no target within --seq-len 4 (2 of 7"));
  EXPECT_TRUE(Warned(":4: longer than --seq-len 4, so split into several rows (1 of 7"));
  EXPECT_TRUE(prepared_.summary.starts_with("2 examples in 3 rows")) << prepared_.summary;
  EXPECT_TRUE(Warned(":5: skipped: its text is empty"));
  EXPECT_TRUE(Warned(":6: skipped: its answer is empty"));
  EXPECT_TRUE(Warned(":7: skipped: it has no answer from the assistant"));
  EXPECT_TRUE(
      FailsWith(Try(R"({"prompt": "abcd", "completion": "e"})"), "has no row with a target; "));
}

TEST_F(RowsTest, ATextWithItsOwnEndTokenGetsNoSecondOne) {
  EXPECT_EQ(Rows(R"({"text": "ab<|endoftext|>"}
                    {"prompt": "a<|endoftext|>", "completion": "b<|endoftext|>"})"),
            (Lines{"a[b$]", "a$[b$]"}));
  dir_.Write("docs/a", "A<|endoftext|>");
  dir_.Write("docs/b", "B");
  EXPECT_EQ(TextRows(dir_ / "docs"), Lines{"A$B$"});
}

TEST_F(RowsTest, AChatWithOnlyEmptyAnswersToTrainOnIsSkipped) {
  AddChatTemplate();
  const std::string_view ask = R"({"messages": [{"role": "user", "content": "u"}, )";
  const std::string_view empty = R"({"role": "assistant", "content": ""}]})";
  const std::string_view answer = R"({"role": "assistant", "content": "a")";
  EXPECT_EQ(Rows(absl::StrCat(ask, empty, "\n", ask, answer, R"(, "weight": 0}, )", empty, "\n",
                              ask, answer, "}]}")),
            Lines{"user: u$assistant: [a$]"});
  EXPECT_TRUE(Warned(":1 and 1 more: skipped: it has no answer from the assistant"));
}

TEST_F(RowsTest, AFileOfStatisticsIsNoRowWhateverTheFlags) {
  dir_.Write("set/train.jsonl", R"({"body": "ab"})");
  dir_.Write("set/more.json", R"({"body": "cd"})");
  dir_.Write("set/stats.json", R"({"rows": 1})");
  request_.columns = {{"text", "body"}};
  for (const DataFormat format : {DataFormat::kAuto, DataFormat::kJson}) {
    request_.format = format;
    EXPECT_EQ(TextRows(dir_ / "set"), (Lines{"cd$", "ab$"}));
    EXPECT_TRUE(Warned("stats.json: skipped: it describes the data"));
  }
  request_.columns = {{"text", "typo"}};
  EXPECT_TRUE(FailsWith(Prepare(dir_ / "set"), "the row has no 'typo'"));
}

TEST_F(RowsTest, AFolderOfTextInSplitsGivesOnlyItsSplit) {
  dir_.Write("set/README.md", "R");
  dir_.Write("set/train.txt", "A");
  dir_.Write("set/valid.txt", "B");
  dir_.Write("set/test.txt", "C");
  EXPECT_EQ(TextRows(dir_ / "set"), Lines{"A$"});
  EXPECT_TRUE(Warned("skipped: not of the train split"));
  EXPECT_EQ(TextRows(dir_ / "set/*.txt"), Lines{"C$A$B$"});
  request_.held_out = true;
  EXPECT_EQ(TextRows(dir_ / "set"), Lines{"B$"});
  std::filesystem::rename(dir_ / "set/README.md", dir_ / "set/notes.md");
  EXPECT_EQ(TextRows(dir_ / "set"), Lines{"R$C$A$B$"});
}

TEST_F(RowsTest, RowsOfIdsAreNeverPacked) {
  request_.pack = true;
  EXPECT_EQ(Rows(R"({"input_ids": [97, 98]}
                    {"text": "cd"}
                    {"input_ids": [101, 102]}
                    {"text": "gh"})"),
            (Lines{"a[b]", "e[f]", "c[d$]|g[h$]"}));
}

TEST_F(RowsTest, MasksBesideIdsAreHonoured) {
  EXPECT_EQ(JsonRows(R"({"input_ids": [0, 1, 2, 3, 4], "attention_mask": [0, 1, 1, 1, 1], )"
                     R"("completion_mask": [0, 0, 0, 1, 1], )"
                     R"("assistant_masks": "[true, true, true, true, false]"})"),
            Lines{"1 2 3 4 | -100 -100 3 -100"});
  EXPECT_EQ(warnings_, "");
  EXPECT_TRUE(
      FailsWith(Try(R"({"input_ids": [1, 2], "loss_mask": [1]})"), "loss_mask has 1 entries"));
  EXPECT_TRUE(FailsWith(Try(R"({"input_ids": [1], "loss_mask": [2]})"), "only zeros and ones"));
  EXPECT_TRUE(FailsWith(Try(R"({"input_ids": [1], "token_weights": [1]})"), "cannot honour"));
}

TEST_F(RowsTest, AVeryLongListOfIdsIsNeverAListOfJsonValues) {
  std::string list = "[5,\n6";
  for (int i = 0; i < 600'000; ++i) list += ",7";
  const std::string row = absl::StrCat("{\n\"input_ids\": ", list, "], \"labels\": ", list);
  int64_t line = 0;
  EXPECT_TRUE(ParseRowJson(row + "]}", line).value().at("input_ids").is_string());
  EXPECT_EQ(JsonRows(row + "]}"), Lines{"5 6 7 7 | 5 6 7 7"});
  EXPECT_TRUE(FailsWith(Try(row + ",1.5]}"), "labels[600002] is 1.5"));
}

TEST_F(RowsTest, AWholeTableAsOneValueIsRecognised) {
  for (const char* table :
       {R"({"prompt": {"0": "a", "1": "b"}, "completion": {"0": "c", "1": "d"}})",
        R"({"0": {"text": "a"}})", R"({"text": ["a", "b"]})",
        R"({"columns": ["text"], "index": [0], "data": [["a"]]})"}) {
    EXPECT_TRUE(FailsWith(Try(table), R"(orient="records")"));
  }
}

TEST_F(RowsTest, ABadValueIsNamed) {
  AddChatTemplate();
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"text": ["a"]})", "text must be a string, but its type is array"},
      {R"({"prompt": "a", "chosen": "b"})", "the row's keys (prompt, chosen) are not"},
      {R"({"completion": "b"})", "the row has no 'prompt' (its keys: completion)"},
      {R"({"query": "a", "response": "b"})",
       "the row has no 'instruction' (its keys: query, response). Name it with "
       "--instruction-column"},
      {R"({"prompt": [], "completion": "b"})", "completion must be a list of messages"},
      {R"({"instruction": "i", "output": "o", "history": ["a"]})", "history must be a list of"},
      {R"({"messages": "[{'role': 'user'}]"})", "messages is a string that does not hold JSON"},
      {R"({"conversations": ["a"]})", "conversations[0]: it must be an object"},
      {R"({"messages": [{"content": "a"}]})", "messages[0]: it has no 'role'"},
      {R"({"messages": [{"role": "user"}]})", "messages[0]: it has no 'content'"},
      {R"({"messages": [{"role": "usr", "content": "a"}]})", "messages[0]: the role 'usr' is not"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})",
       "messages[0]: its content has a part that is not text"}};
  for (const auto& [row, problem] : cases) {
    EXPECT_TRUE(FailsWith(Try(absl::StrCat("\n", row)), absl::StrCat("a.jsonl:2: ", problem)));
  }
}

}  // namespace
}  // namespace zerod
