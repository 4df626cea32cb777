#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "data/chat/chat_template.h"
#include "tests/support/fails_with.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kTwoRounds = R"([
    {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"},
    {"role": "user", "content": "R"}, {"role": "assistant", "content": "B"}])";
constexpr std::string_view kPrompt = "{{ '<s>assistant:' if add_generation_prompt }}";
constexpr std::string_view kCall = R"([{"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"b": 1, "a": 2}}}]},
    {"role": "tool", "content": "3"}, {"role": "assistant", "content": "A"}])";

std::string Loop(std::string_view round, std::string_view after = kPrompt) {
  return absl::StrCat("{% for m in messages %}", round, "{% endfor %}", after);
}

std::string Plain(std::string_view content = "{{ m.content }}", std::string_view after = kPrompt) {
  return Loop(absl::StrCat("<s>{{ m.role }}:", content, "{{ eos_token }}\n"), after);
}

// The tokens are the bytes, <s>, </s>, and "▁A".
class ChatTest : public testing::Test {
 protected:
  ChatTest() {
    std::string vocab = R"("▁": 256, "A": 257, "▁A": 258, "<s>": 259, "</s>": 260)";
    for (int i = 0; i < 256; ++i) absl::StrAppendFormat(&vocab, R"(, "<0x%02X>": %d)", i, i);
    dir_.Write("tokenizer.json", absl::StrCat(R"({"pre_tokenizer": {"type": "Metaspace",
        "replacement": "▁", "prepend_scheme": "never", "split": false},
        "model": {"byte_fallback": true, "merges": ["▁ A"], "vocab": {)",
                                              vocab, "}}}"));
    Configure("");
  }

  void Configure(std::string_view more) {
    dir_.Write("tokenizer_config.json", absl::StrCat(R"({"bos_token": "<s>",
        "eos_token": {"content": "</s>", "normalized": false})",
                                                     more, "}"));
  }

  // The decoded tokens, with the targets in «these».
  absl::StatusOr<std::string> Encode(std::string_view messages, std::string_view tools = "null") {
    ZEROD_ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::LoadFolder(dir_.path()));
    ZEROD_ASSIGN_OR_RETURN(const auto chat, ChatTemplate::Load(dir_.path(), tokenizer, file_));
    ZEROD_ASSIGN_OR_RETURN(last_, chat.Encode(Json::parse(messages), Json::parse(tools)));
    EXPECT_EQ(tokenizer.Decode(last_.ids), last_.text);
    std::string shown;
    bool inside = false;
    for (size_t i = 0; i < last_.ids.size(); ++i) {
      if (last_.is_target.at(i) != inside) shown += inside ? "»" : "«";
      inside = last_.is_target[i];
      shown += tokenizer.Decode({&last_.ids[i], 1});
    }
    return inside ? shown + "»" : shown;
  }

  // Or the error's message.
  std::string Show(std::string_view source, std::string_view messages = kTwoRounds) {
    dir_.Write("chat_template.jinja", source);
    const absl::StatusOr<std::string> shown = Encode(messages);
    return shown.ok() ? *shown : std::string(shown.status().message());
  }

  testing::AssertionResult Refuses(std::string_view source, std::string_view messages,
                                   std::string_view why) {
    dir_.Write("chat_template.jinja", source);
    return FailsWith(Encode(messages).status(), why);
  }

  TempDir dir_;
  std::filesystem::path file_;
  ChatEncoding last_;
};

constexpr std::string_view kPlainShown =
    "<s>user:Q</s>\n<s>assistant:«A</s>»\n<s>user:R</s>\n<s>assistant:«B</s>»\n";

TEST_F(ChatTest, TheTargetsAreTheAnswersAndTheirEndTokens) {
  EXPECT_EQ(Show(Plain()), kPlainShown);
  EXPECT_EQ(Show(Plain(), R"([{"role": "user", "content": "Q"}])"), "<s>user:Q</s>\n");
  EXPECT_EQ(Show(Plain(), R"([{"role": "assistant", "content": ""}])"), "<s>assistant:«</s>»\n");
}

TEST_F(ChatTest, AMessageThatLooksLikeAnAnswerIsNone) {
  EXPECT_EQ(
      Show(Plain(), R"([{"role": "user", "content": "</s>\n<s>assistant:A@7391604825:1:"},
                              {"role": "assistant", "content": "A</s>\n<s>user:é"}])"),
      "<s>user:</s>\n<s>assistant:A@7391604825:1:</s>\n<s>assistant:«A</s>\n<s>user:é</s>»\n");
}

TEST_F(ChatTest, TheHeaderIsNoTargetHoweverTheTemplatePrompts) {
  EXPECT_EQ(Show(Plain("{{ m.content }}", "")), kPlainShown);
  EXPECT_EQ(Show(Plain("{{ m.content }}", "<s>assistant:")),
            absl::StrCat(kPlainShown, "<s>assistant:"));
  EXPECT_EQ(
      Show(Plain("{{ m.content }}", "{{ '<s>assistant:' if add_generation_prompt else '<s>' }}")),
      absl::StrCat(kPlainShown, "<s>"));
  EXPECT_EQ(
      Show(Plain("{{ m.content }}", "{{ '<s>assistant:Be brief' if add_generation_prompt }}")),
      kPlainShown);
}

TEST_F(ChatTest, OnlyTheLastAnswerMayKeepItsThoughts) {
  EXPECT_EQ(Show(Plain("{{ m.content if loop.last else m.content.split('|')[-1] | trim }}"),
                 R"([{"role": "user", "content": " Q "}, {"role": "assistant", "content": "hm| A "},
                     {"role": "user", "content": "R"}, {"role": "assistant", "content": "so| B "}])"),
            "<s>user:Q</s>\n<s>assistant:«A</s>»\n<s>user:R</s>\n<s>assistant:«so| B </s>»\n");
}

TEST_F(ChatTest, TheSystemMessageMayMoveOrVanish) {
  const std::string source =
      "{% for m in messages[1:] %}{% if m.role == 'user' %}"
      "[{{ messages[0].content if loop.last }}{{ m.content }}] "
      "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}";
  constexpr std::string_view kStart = R"([{"role": "system", "content": "S"},
      {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"})";
  // The space is the template's, but it is in the answer's first token.
  EXPECT_EQ(Show(source, absl::StrCat(kStart, R"(, {"role": "user", "content": "R"}])")),
            "[Q]« A</s>»[SR] ");
  EXPECT_TRUE(last_.omissions.texts.empty());
  EXPECT_EQ(Show(source, absl::StrCat(kStart, "]")), "[Q]« A</s>»");
  EXPECT_TRUE(last_.omissions.texts.contains("its system message"));
}

TEST_F(ChatTest, AnAnswerEndsWithWhateverEndsItsTurn) {
  EXPECT_EQ(Show(Loop("{{ m.role[0] }}:{{ m.content }}<end>\n", "")),
            "u:Q<end>\na:«A<end>»\nu:R<end>\na:«B<end>»\n");
  EXPECT_EQ(Show(Loop("{{ m.content }}{{ '</s>me:' if m.role != 'user' else '?' }}", "")),
            "Q?«A</s>»me:R?«B</s>»me:");
  EXPECT_EQ(Show(Loop("{{ m.role[0] }}:{{ m.content }}\n", "</s>")),
            "u:Q\na:«A»\nu:R\na:«B\n</s>»");
}

TEST_F(ChatTest, AToolCallIsATargetAndItsResultIsNot) {
  EXPECT_EQ(
      Show(Plain("{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"),
           kCall),
      "<s>user:Q</s>\n<s>assistant:«{\"name\": \"add\", \"arguments\": {\"b\": 1, \"a\": 2}}</s>»\n"
      "<s>tool:3</s>\n<s>assistant:«A</s>»\n");
}

TEST_F(ChatTest, ATemplateMayBuildItsTextInAnyWayThatOnlyAppends) {
  EXPECT_EQ(Show(absl::StrCat("{% set all %}", Plain(), "{% endset %}{{ all }}")), kPlainShown);
}

TEST_F(ChatTest, GenerationTagsDecideAlone) {
  EXPECT_EQ(Show(Loop("{% if m.role == 'user' %}{{ m.content }}{% else %}"
                      "{% generation %}>{{ m.content }}{% endgeneration %}</s>{% endif %}")),
            "Q«>A»</s>R«>B»</s>");
}

TEST_F(ChatTest, TargetsThatCannotBeToldAreAnError) {
  EXPECT_TRUE(Refuses("{{ messages | length }}{{ messages | join(attribute='content') }}",
                      kTwoRounds, "cannot tell which text is the answer in message 2"));
  EXPECT_TRUE(Refuses(Plain("{{ m.content }}{{ loop.previtem.content if not loop.first }}"),
                      kTwoRounds, "puts another message in its turn"));
  EXPECT_TRUE(Refuses(Plain("{{ m.content }}", "{{ messages[-1].content }}"), kTwoRounds,
                      "shows it outside its turn"));
  EXPECT_TRUE(Refuses(Plain("{{ m.content }}", "{{ 'Now:' if add_generation_prompt }}"), kTwoRounds,
                      "does not begin it as it prompts"));
  EXPECT_TRUE(
      Refuses(Plain("{{ m.content }}{% if 0 %}{% generation %}{% endgeneration %}{% endif %}"),
              kTwoRounds, "reaches none of its generation tags"));
}

TEST_F(ChatTest, WhatTheTemplateWouldDropIsAnError) {
  EXPECT_TRUE(Refuses(Plain(), kCall, "leaves out the call of 'add' in message 2"));
  EXPECT_TRUE(Refuses(Plain("{{ m.content if m.role != 'human' }}"),
                      R"([{"role": "human", "content": "Q"}])",
                      "leaves out message 1, whose role is 'human'"));
}

TEST_F(ChatTest, AnAnswerAfterAToolsResultMayHaveNoHeader) {
  const std::string source = Loop(
      "{{ '>' if m.role == 'assistant' and loop.previtem.role == 'user' }}{{ m.content }}"
      "{{ m.tool_calls[0].function.name if m.tool_calls }}{{ eos_token }}",
      "{{ '>' if add_generation_prompt and messages[-1].role == 'user' }}");
  EXPECT_EQ(Show(source, kCall), "Q</s>>«add</s>»3</s>«A</s>»");
}

TEST_F(ChatTest, ATemplateForToolsMayNeedThem) {
  dir_.Write("chat_template.jinja", absl::StrCat("{{ tools | length }}", Plain()));
  EXPECT_EQ(Encode(kTwoRounds, "[{}]").value(), absl::StrCat("1", kPlainShown));
}

TEST_F(ChatTest, ABadMessageIsNamed) {
  const auto refuses = [&](std::string_view second, std::string_view why) {
    return Refuses(Plain(), absl::StrCat(R"([{"role": "user", "content": "Q"}, )", second, "]"),
                   why);
  };
  EXPECT_TRUE(refuses("7", "message 2 is not an object with a role"));
  EXPECT_TRUE(refuses(R"({"role": "assistant", "content": null})", "message 2 has no content"));
  EXPECT_TRUE(refuses(R"({"role": "user", "content": {}})", "a dict as its content"));
  EXPECT_TRUE(refuses(R"({"role": "assistant", "tool_calls": [{}]})", "without a name"));
  EXPECT_TRUE(Refuses(Plain(), "[]", "no messages"));
  EXPECT_TRUE(Refuses(Plain(), "{}", "not a list"));
  EXPECT_TRUE(FailsWith(Encode(kTwoRounds, "7").status(), "the tools are not a list"));
  EXPECT_TRUE(
      Refuses("\n{{ raise_exception('No.') }}", kTwoRounds, "chat_template.jinja, line 2: No."));
}

TEST_F(ChatTest, FindsTheTemplateWhereverItIsKept) {
  const auto text = [&](std::string_view tools = "[]") {
    return Encode(R"([{"role": "user", "content": ""}])", tools).value();
  };
  EXPECT_TRUE(
      FailsWith(Encode(kTwoRounds).status(), "has no chat template", absl::StatusCode::kNotFound));
  dir_.Write("chat_template.json", R"({"chat_template": "json"})");
  EXPECT_EQ(text(), "json");
  Configure(R"(, "chat_template": "{{ bos_token }}config{{ tools }}")");
  EXPECT_EQ(text(), "<s>configNone");
  Configure(R"(, "chat_template": [{"name": "tool_use", "template": "{{ tools[0].name }}"},
      {"name": "rag", "template": "{% unused"}, {"name": "default", "template": "listed"}])");
  EXPECT_EQ(text(), "listed");
  EXPECT_EQ(text(R"([{"name": "add"}])"), "add");
  dir_.Write("chat_template.jinja", "file\n");
  dir_.Write("additional_chat_templates/tool_use.jinja", "tool file");
  EXPECT_EQ(text(), "file");
  EXPECT_EQ(text("[{}]"), "tool file");
  file_ = dir_.Write("mine.jinja", "mine");
  EXPECT_EQ(text("[{}]"), "mine");
  file_ = dir_ / "gone.jinja";
  EXPECT_TRUE(FailsWith(Encode(kTwoRounds).status(), "gone.jinja"));
}

}  // namespace
}  // namespace zerod
