// That nothing in a chat vanishes unsaid, and that what says what to train on is obeyed.

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_replace.h"
#include "data/rows/examples.h"
#include "tests/data/data_fixture.h"

namespace zerod {
namespace {

constexpr std::string_view kAsk = R"({"messages": [{"role": "user", "content": "u"}, )";

// A template in which each message is "role: BODY$".
std::string TemplateWith(std::string_view body, std::string_view before = "") {
  return absl::StrCat(before, "{% for m in messages %}{{ m.role }}: ", body,
                      "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}");
}

class ChatRowsTest : public DataTest {
 protected:
  ChatRowsTest() { AddChatTemplate(); }

  void Use(std::string_view source) { dir_.Write("model/chat_template.jinja", source); }
  absl::Status Try(std::string_view row) { return Prepare(dir_.Write("a.jsonl", row)); }
  std::string Row(std::string_view row) { return MarkedRows(dir_.Write("a.jsonl", row)).at(0); }

  static std::string Answering(std::string_view keys, std::string_view of_row = "") {
    return absl::StrReplaceAll(
        absl::StrCat(kAsk, R"({"role": "assistant", )", keys, "}]", of_row, "}"), {{"\n", ""}});
  }
  // What follows the question.
  std::string Answer(std::string_view keys, std::string_view of_row = "") {
    return absl::StrReplaceAll(Row(Answering(keys, of_row)), {{"user: u$assistant: ", ""}});
  }
};

TEST_F(ChatRowsTest, EverySpellingOfALossFlagIsHonoured) {
  for (const char* flag : {R"("loss": false)", R"("train": "False")", R"("loss_weight": 0.0)",
                           R"("loss_scale": 0, "loss": true)", R"("masked": true)"}) {
    EXPECT_EQ(Row(absl::StrCat(R"({"system": "s", )", kAsk.substr(1),
                               R"({"role": "assistant", "content": "a", )", flag,
                               R"(}, {"role": "assistant", "content": "b", "train": true}]})")),
              "system: s$user: u$assistant: a$assistant: [b$]");
    EXPECT_EQ(warnings_, "");
    EXPECT_EQ(Row(absl::StrCat(R"({"text": "ab", )", flag, "}\n", R"({"text": "cd"})")), "c[d$]");
    EXPECT_TRUE(Warned(":1: skipped: it is marked as not to be trained on (1 of 2 rows)"));
  }
}

TEST_F(ChatRowsTest, APartThatIsNotTrainedOnIsFoundWhereverTheTemplatePutsIt) {
  EXPECT_EQ(Answer(R"("content": [{"text": "a", "train": false}, {"value": "a"},
      {"type": "text", "content": "é", "weight": 0}, "a"])"),
            "a[a]é[a$]");
  EXPECT_EQ(Answer(R"("loss": false, "content": ["a", {"text": "b", "train": true}])"), "a[b$]");
  Use(TemplateWith("{{ m.thinking }}={{ m.content | trim }}"));
  EXPECT_EQ(Answer(R"("reasoning": [{"text": "a", "train": false}, "a"],
      "content": [{"text": " a", "train": false}, "a "])"),
            "user: =u$assistant: a[a=]a[a$]");
  Use(TemplateWith("{{ m.content.split('|')[-1] }}"));
  EXPECT_EQ(Answer(R"("content": [{"text": "a|", "train": false}, "a"])"), "[a$]");
  Use(TemplateWith("{{ m.content.split('|') | reverse | join }}"));
  EXPECT_TRUE(FailsWith(Try(Answering(R"("content": ["xy", {"text": "|", "train": false}, "z"])")),
                        "rearranges message 2"));
}

TEST_F(ChatRowsTest, WhatCannotBeHonouredIsRefused) {
  const std::pair<std::string, std::string_view> cases[] = {
      {Answering(R"("content": "a", "loss_scale": 2)"), "its loss_scale must be 0 or 1"},
      {Answering(R"("content": "a", "train_detail": [{}])"), "'train_detail' seems to say"},
      {Answering(R"("content": [{"text": "a", "token_mask": [1]}])"), "'token_mask' seems to say"},
      {Answering(R"("tool_calls": [{"name": "f", "train": false}])"), "a tool call cannot be"},
      {Answering(R"("content": "a")", R"(, "weight": 0.5)"), "its weight must be 0 or 1"},
      {Answering(R"("content": "a")", R"(, "completion_mask": [1])"), "'completion_mask' seems"},
      {Answering(R"("content": "a")", R"(, "labels": [1])"), "its list 'labels' cannot"},
      {Answering(R"("content": "a")", R"(, "kto_tag": true)"), "it is preference data"},
      {Answering(R"("content": "a")", R"(, "rejected_response": "b")"), "it is preference data"},
      {R"({"prompt": "a", "completion": "b", "label": "False"})", "it is preference data"},
      {R"({"prompt": "a", "chosen": "b", "rejected": "c"})", "it is preference data"},
      {R"({"messages": [{"role": "user", "content": "u", "train": true}]})",
       "trains only on the assistant's"}};
  for (const auto& [row, problem] : cases) EXPECT_TRUE(FailsWith(Try(row), problem));

  EXPECT_EQ(Row(R"({"text": "ab", "label": 0})"), "a[b$]");
  request_.columns = {{"completion", "chosen"}};
  EXPECT_EQ(Row(R"({"prompt": "a", "chosen": "b", "rejected": "c"})"), "a[b$]");
}

TEST_F(ChatRowsTest, ReasoningGetsTheKeyThatTheTemplateReads) {
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    Use(TemplateWith(absl::StrCat("{{ m.", key, " }}{{ m.content }}")));
    for (const char* keys :
         {R"("content": "a", "thinking": "r")", R"("content": "a", "reasoning_content": "r")",
          R"("content": "a", "reasoning": "r", "reasoning_content": "r", "thinking": "")",
          R"("content": [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}])"}) {
      EXPECT_EQ(Answer(keys), "[ra$]") << key << " " << keys;
      EXPECT_EQ(warnings_, "");
    }
  }
}

TEST_F(ChatRowsTest, EverySpellingOfACallIsATarget) {
  for (const char* keys :
       {R"("content": "", "function_call": {"name": "f", "arguments": "{\"x\": null}"})",
        R"("content": [{"type": "tool_call",
            "value": "{\"name\": \"f\", \"arguments\": {\"x\": null}}"}])"}) {
    EXPECT_EQ(Answer(keys, R"(, "functions": [{"name": "f"}])"),
              R"(tools: [{"type": "function", "function": {"name": "f"}}];)"
              R"([{"name": "f", "arguments": {"x": null}}$])");
    EXPECT_EQ(warnings_, "");
  }
  Answer(R"("function_call": {"name": "f", "arguments": {"x": null}})");
  EXPECT_TRUE(Warned("have keys that are null"));
}

TEST_F(ChatRowsTest, ATextThatIsLeftOutIsCountedThoughItsWordsAreElsewhere) {
  Use(TemplateWith("{{ m.content.split('</think>')[-1] }}"));
  EXPECT_EQ(Answer(R"("content": "<think>a</think>a", "name": "a", "score": 0)",
                   R"(, "tools": [{"name": "a"}])"),
            "[a$]");
  for (const char* what : {"an answer's reasoning, such as its <think> block. To train on it",
                           "'messages[].name' is not used", "'messages[].score' is not used",
                           "leaves out some or all of its tools (1 of 1 rows)"}) {
    EXPECT_TRUE(Warned(what));
  }
  Answer(R"("content": "<think>\n</think>a")");
  EXPECT_EQ(warnings_, "");
}

TEST_F(ChatRowsTest, TheTemplateGetsTheKwargsOfTheRowAndOfTheFlag) {
  Use(TemplateWith("{{ m.content }}", "{{ first }}{{ second }}"));
  request_.template_kwargs = R"({"first": 1, "second": 2})";
  EXPECT_EQ(Answer(R"("content": "a")",
                   R"(, "chat_template_kwargs": {"first": null, "second": 3, "third": 4})"),
            "13[a$]");
  EXPECT_TRUE(Warned("'chat_template_kwargs.third' is not used"));
  EXPECT_EQ(Row(R"({"instruction": "u", "output": "a"})"), "12user: u$assistant: [a$]");
  EXPECT_EQ(warnings_, "");
  Row(R"({"text": "ab"})");
  EXPECT_TRUE(Warned("chat_template_kwargs are not used"));
  request_.template_kwargs = R"({"messages": []})";
  EXPECT_TRUE(FailsWith(Try(Answering(R"("content": "a")")), "cannot have 'messages'"));
  EXPECT_TRUE(FailsWith(ParseTemplateKwargs("first=1").status(), "must be a JSON object"));
}

TEST_F(ChatRowsTest, TheTokenThatEndsTheAnswersIsKeptWithTheCache) {
  Use("{% for m in messages %}{% generation %}{{ m.content }}{{ eos_token }}\n{% endgeneration %}"
      "{% endfor %}");
  const std::filesystem::path file = dir_.Write("a.jsonl", Answering(R"("content": "a")"));
  for (const bool reused : {false, true}) {
    ASSERT_EQ(Prepare(file, {.earlier_cache = dir_ / "out/cache"}), absl::OkStatus());
    EXPECT_EQ(prepared_.reused, reused);
    EXPECT_EQ(prepared_.end_tokens, std::set<int32_t>{256});
  }
  Use("{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}");
  Answer(R"("content": "a")");
  EXPECT_TRUE(prepared_.end_tokens.empty());
  EXPECT_TRUE(Warned("does not learn to stop"));
}

// Makes chats in which each text has a marker of its own.
class RandomChats {
 public:
  struct Marker {
    std::string text;
    std::string warning;  // Part of the one that must count it, if it is not in the row.
  };

  explicit RandomChats(unsigned seed) : random_(seed) {}

  const std::vector<Marker>& markers() const { return markers_; }

  RowJson Next() {
    markers_.clear();
    RowJson row;
    RowJson& messages = row["messages"];
    if (OneIn(2)) messages.push_back(Message("system"));
    for (size_t rounds = 1 + random_() % 3; rounds > 0; --rounds) {
      messages.push_back(Message("user"));
      if (OneIn(3)) {
        messages.push_back(Call());
        messages.push_back(Message("tool"));
      }
      messages.push_back(Message("assistant"));
    }
    if (OneIn(3)) {
      RowJson& tool = row["tools"][0]["function"];
      tool["name"] = "f";
      tool["description"] = Text("its tools");
      tool["parameters"]["properties"][Mark("its tools")]["description"] = Text("its tools");
    }
    return row;
  }

 private:
  bool OneIn(unsigned count) { return random_() % count == 0; }

  std::string Mark(std::string_view warning) {
    return markers_.emplace_back(absl::StrCat("M", markers_.size(), "x"), std::string(warning))
        .text;
  }

  std::string Text(std::string_view warning) {
    static constexpr std::string_view kFillers[] = {"",   " ",   "\n", "\"é\" ",
                                                    "\\", "<b>", "　", "it's"};
    std::string text(kFillers[random_() % std::size(kFillers)]);
    for (size_t count = 1 + random_() % 3; count > 0; --count) {
      text += Mark(warning);
      text += kFillers[random_() % std::size(kFillers)];
    }
    return text;
  }

  RowJson Message(std::string_view role) {
    RowJson message;
    message["role"] = role;
    const std::string_view content = role == "system" ? "message" : "a message's content";
    std::string text = Text(content);
    if (role == "assistant" && OneIn(3)) {
      text = absl::StrCat("<think>", Text("reasoning"), "</think>", text);
    } else if (role == "assistant" && OneIn(2)) {
      const std::string key(kReasoningKeys[random_() % kReasoningKeys.size()]);
      message[key] = Text("reasoning");
    }
    if (OneIn(3)) {
      RowJson& parts = message["content"];
      parts[0]["text"] = text;
      parts[1]["value"] = Text(content);
      if (OneIn(2)) parts[1]["note"] = Text("'messages[].content[].note'");
    } else {
      message["content"] = text;
    }
    if (OneIn(4)) message["name"] = Text("'messages[].name'");
    if (OneIn(6)) message["meta"]["sources"][0] = Text("'messages[].meta'");
    return message;
  }

  RowJson Call() {
    RowJson message = Message("assistant");
    RowJson& call = message["tool_calls"][0];
    call["id"] = Mark("'messages[].tool_calls[].id'");
    call["function"]["name"] = "f";
    call["function"]["arguments"][Mark("arguments")] = Text("arguments");
    return message;
  }

  std::mt19937 random_;
  std::vector<Marker> markers_;
};

TEST_F(ChatRowsTest, EachMarkerOfARandomChatIsInTheRowOrInAWarning) {
  const std::string names = "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}";
  const std::string templates[] = {
      // It shows all that it is given.
      TemplateWith(
          "{{ m.name }}{{ m.meta | tojson if m.meta }}{{ m.reasoning }}{{ m.content | trim }}"
          "{{ m.tool_calls | tojson if m.tool_calls }}",
          "{{ tools | tojson if tools }}"),
      // For inference: it cuts all reasoning.
      TemplateWith("{{ m.content.split('</think>')[-1] }}" + names),
      // It keeps the last answer's reasoning, and shows calls in place of the content.
      TemplateWith("{{ m.reasoning_content if loop.last }}{{ m.content if not m.tool_calls }}"
                   "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
                   "{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"),
      // It has tags, drops the system message, and keeps the last line of a tool's result.
      "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{% generation %}"
      "{{ m.thinking }}{{ m.content | e }}" +
          names +
          "{{ eos_token }}{% endgeneration %}"
          "{% elif m.role == 'tool' %}{{ m.content.strip().split('\\n')[-1] }}"
          "{% else %}{{ m.name }}:{{ m.content }}{% endif %}{% endfor %}"};
  request_.example_row_tokens = 1 << 16;
  for (const std::string& source : templates) {
    Use(source);
    ExampleMaker maker(request_);
    RandomChats chats(7);
    int missing = 0;
    for (int i = 0; i < 200; ++i) {
      const Record record{.json = chats.Next().dump()};
      SCOPED_TRACE(source + "\n" + record.json);
      ExampleBatch batch;
      ASSERT_EQ(maker.AddRow(record, "a", batch), absl::OkStatus());
      const std::string row = maker.tokenizer()->Decode(batch.list.at(0).ids);
      const Lines warnings = batch.warnings.Lines(1);
      warnings_ = absl::StrJoin(warnings, "\n");
      Lines deserved;
      for (const auto& [marker, warning] : chats.markers()) {
        if (absl::StrContains(row, marker)) continue;
        ++missing;
        // Reasoning that is written in the content may go with all of that.
        const bool with_content = warning == "reasoning" && Warned("a message's content");
        EXPECT_TRUE(with_content || Warned(warning)) << marker << " is not in " << row;
        deserved.push_back(warning);
      }
      // Nor is there a false alarm.
      EXPECT_EQ(deserved.empty(), warnings.empty()) << warnings_;
    }
    EXPECT_GT(missing, 0);
  }
}

}  // namespace
}  // namespace zerod
