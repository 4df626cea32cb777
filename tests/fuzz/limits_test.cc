// Input beyond a parser's limits, and input that is within them but made to be slow. With a
// quadratic method, a test of the second kind would not end before its time limit.

#include <gtest/gtest.h>

#include <limits>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/best_choice.h"
#include "core/config/relaxed_json.h"
#include "core/lora_targets.h"
#include "data/tokenizer/unicode.h"
#include "models/hf/folder_layout.h"
#include "tests/fuzz/targets.h"
#include "tests/support/fails_with.h"
#include "tests/support/temp_dir.h"

namespace zerod::fuzz {
namespace {

using absl::StrCat;

std::string Times(int count, std::string_view text) {
  std::string out;
  for (int i = 0; i < count; ++i) out += text;
  return out;
}

std::string Nest(int depth) { return std::string(depth, '[') + std::string(depth, ']'); }
std::string ListOf(int count, std::string_view item) {
  return StrCat("[", Times(count - 1, StrCat(item, ",")), item, "]");
}

testing::AssertionResult Refuses(const Target& target, std::string_view input,
                                 std::string_view message) {
  return FailsWith(
      target.run(input), message,
      &target == &kManifest ? absl::StatusCode::kDataLoss : absl::StatusCode::kInvalidArgument);
}

TEST(ConfigLimits, BothKindsOfConfigHaveThem) {
  for (const Target* target : {&kConfig, &kModelConfig}) {
    const auto with = [](std::string_view key, std::string_view value) {
      return StrCat(R"({"model_type": "gpt2", ")", key, "\": ", value, "}");
    };
    EXPECT_EQ(target->run(with("a", Nest(31))), absl::OkStatus());
    EXPECT_TRUE(Refuses(*target, with("a", Nest(32)), "32 levels"));
    EXPECT_EQ(target->run(with("a", ListOf(9'997, "{}"))), absl::OkStatus());
    EXPECT_TRUE(Refuses(*target, with("a", ListOf(9'998, "{}")), "10000 values"));
    EXPECT_EQ(target->run(with(Times(254, "k"), R"({"a": 1})")), absl::OkStatus());
    EXPECT_TRUE(Refuses(*target, with(Times(255, "k"), R"({"a": 1})"), "256 bytes"));
    EXPECT_TRUE(Refuses(*target, with("a", StrCat(std::string(1 << 20, ' '), 1)), "1 MiB"));
  }
}

TEST(ConfigLimits, DotsInAKeyCountAsNesting) {
  EXPECT_TRUE(Refuses(kConfig, StrCat("{\"comet", Times(40, ".a"), "\": 1}"), "32 levels"));
  EXPECT_TRUE(Refuses(kConfig, StrCat(kNextPart, "wandb", Times(60'000, ".a"), "=x"), "256 bytes"));
}

TEST(ConfigLimits, CommentsTakeLinearTime) {
  EXPECT_EQ(StrictJson(Times(1'000'000, "1/**/")), Times(1'000'000, "1    "));
  EXPECT_EQ(StrictJson(Times(100'000, "/*,") + "#" + std::string(5'000'000, '*')).size(),
            5'500'001);
}

TEST(ConfigLimits, AModelsSizesAndScalesAreFinite) {
  EXPECT_TRUE(Refuses(kModelConfig, R"({"model_type": "qwen3", "num_attention_heads": 4194304,
      "hidden_size": 4194304, "num_hidden_layers": 4096})",
                      "times head_dim"));
  EXPECT_TRUE(Refuses(kModelConfig, R"({"model_type": "llama",
      "rope_scaling": {"type": "linear", "factor": 5e-324}})",
                      "no finite scale"));
}

TEST(ConfigLimits, AModelThatIsNotBuiltInIsNoFinding) {
  EXPECT_TRUE(FailsWith(
      kModelConfig.run(R"({"model_type": "llama", "rope_parameters": {"rope_type": "other"}})"),
      "is not supported", absl::StatusCode::kUnimplemented));
}

TEST(ConfigLimits, ALoraTargetNeitherBacktracksNorOverflowsTheStack) {
  const auto match = [](const std::string& target) {
    return MatchLoraTargets({"model.layers.10.self_attn.q_proj"}, {target}).status();
  };
  EXPECT_EQ(match(R"(^(?!.*mlp).*\.\d{1,2}\..*(q|v)_proj$)"), absl::OkStatus());
  EXPECT_TRUE(FailsWith(match("(?!.*attn).*"), "matches no layer"));
  EXPECT_TRUE(FailsWith(match("((.*)*)*x"), "matches no layer"));
  EXPECT_TRUE(FailsWith(match("((.*)*)*k_proj"), "matches no layer"));
  EXPECT_TRUE(FailsWith(match(Times(100'000, "(")), "too deeply nested"));
  EXPECT_TRUE(FailsWith(match("((.?){99}){99}"), "too large"));
  EXPECT_TRUE(FailsWith(match(Times(9, "(?=.*") + "x" + Times(9, ")") + ".*"), "too complex"));
  EXPECT_TRUE(FailsWith(match(R"((.*)\1)"), "too complex"));
}

TEST(JsonLimits, EachStoredFormHasThem) {
  EXPECT_TRUE(Refuses(kSafetensors, StrCat(Nest(33), kNextPart), "32 levels"));
  EXPECT_TRUE(Refuses(kSafetensors, StrCat(ListOf(2'000'000, "0"), kNextPart), "2000000 values"));
  EXPECT_TRUE(Refuses(kManifest, StrCat("\"a\": ", Nest(32), "}"), "32 levels"));
  EXPECT_TRUE(Refuses(kManifest, std::string(16'000'000, ','), "16000000 values"));
  EXPECT_TRUE(Refuses(kTokenizer, std::string(8'000'000, ','), "8000000 values"));
  EXPECT_TRUE(Refuses(kTokenizer,
                      StrCat("{}", kNextPart, R"({"chat_template": )", Nest(500'000), "}"),
                      "32 levels"));
  const TempDir dir;
  dir.Write("model.safetensors.index.json", std::string(2'000'000, ','));
  EXPECT_TRUE(FailsWith(ListWeightFiles(dir.path()).status(), "2000000 values"));
}

TEST(JsonLimits, WhatIsInAStringDoesNotCount) {
  EXPECT_EQ(kSafetensors.run(StrCat(R"({"__metadata__": {"a": "\\", "b": "\")", Times(99, "["),
                                    "\"}}", kNextPart)),
            absl::OkStatus());
}

TEST(JobFileLimits, AStrayCommaIsRefused) {
  for (const char* text : {",", "{steps: 1},", "steps: 1\n---\n,", "steps: 1\n---\nlr: 1"}) {
    EXPECT_TRUE(Refuses(kJobFlags, text, "one mapping")) << text;
  }
}

TEST(JobFileLimits, AnAliasCountsWithItsBytes) {
  const std::string start = StrCat("model: m\ndata: d\nout: &a ", Times(100'000, "x"), "\n");
  EXPECT_EQ(kJobFlags.run(StrCat(start, "set: ", ListOf(3, "*a"))), absl::OkStatus());
  for (const std::string& rest :
       {"set: " + ListOf(50, "*a"), "config: {a: " + ListOf(50, "*a") + "}",
        "config: " + ListOf(50, "{*a : 1}"), "set: {" + Times(50, "*a : 1, ") + "}"}) {
    EXPECT_TRUE(Refuses(kJobFlags, start + rest, "too large")) << rest;
  }
}

TEST(DescriptionLimits, NoCountOverflows) {
  // The first line with a key counts.
  const auto with = [](std::string_view line) {
    return StrCat(line, "\n", kDescription.seeds()[0]);
  };
  EXPECT_EQ(kDescription.run(with("data_parts=9223372036854775806:1 1:1")), absl::OkStatus());
  EXPECT_TRUE(Refuses(kDescription, with("data_parts=9223372036854775807:1 1:1"), "data_parts"));
  BestChoice best{.step = 1, .loss = 0, .worse_since = std::numeric_limits<int>::max()};
  best.Consider(2, 1);
  EXPECT_EQ(best.worse_since, std::numeric_limits<int>::max());
}

TEST(AdapterLimits, OneThatListsATokenTwiceIsLeftToPeft) {
  const std::string twice = absl::StrReplaceAll(kPeftAdapter.seeds()[1], {{"[257,", "[257, 257,"}});
  ASSERT_NE(twice, kPeftAdapter.seeds()[1]);
  // The target aborts if zerod's own LoRA takes it, and then cannot read a token's row.
  EXPECT_EQ(kPeftAdapter.run(twice), absl::OkStatus());
}

TEST(AddedTokenLimits, EachIdIsOneThatAModelCanHave) {
  const auto with = [](std::string_view id) {
    return StrCat(R"({"model": {"vocab": {"a": )", id, "}}}", kNextPart, "{}");
  };
  EXPECT_EQ(kAddedTokens.run(with("4194301")), absl::OkStatus());
  for (const char* id : {"4194302", "2147483647", "4294967296", "-1", "1e38", "null"}) {
    EXPECT_TRUE(Refuses(kAddedTokens, with(id), "from 0 to 4194303")) << id;
  }
}

// A tokenizer with one more key, and a text.
std::string TokenizerWith(std::string_view key, std::string_view value,
                          std::string_view text = "a") {
  return StrCat(R"({"model": {"merges": [], "vocab": {"a": 0}}, ")", key, "\": ", value, "}",
                kNextPart, kNextPart, text);
}

std::string Sequence(std::string_view key, int count, std::string_view step) {
  return StrCat(R"({"type": "Sequence", ")", key, "\": ", ListOf(count, step), "}");
}

TEST(TokenizerLimits, NoStageMakesATextGrowWithoutEnd) {
  const auto doubled = [](int times) {
    return TokenizerWith(
        "normalizer",
        Sequence("normalizers", times,
                 R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})"));
  };
  EXPECT_EQ(kTokenizer.run(doubled(10)), absl::OkStatus());
  EXPECT_TRUE(Refuses(kTokenizer, doubled(64), "1 bytes into more than the limit of 1040"));
  EXPECT_TRUE(Refuses(kTokenizer, doubled(65), "more than 64 normalizers"));
  EXPECT_TRUE(Refuses(
      kTokenizer,
      TokenizerWith("pre_tokenizer",
                    Sequence("pretokenizers", 3, R"({"type": "Metaspace", "replacement": "b"})")),
      "put a space in front"));
  EXPECT_TRUE(Refuses(
      kTokenizer,
      TokenizerWith("post_processor",
                    StrCat(R"({"type": "TemplateProcessing", "single": )",
                           ListOf(33, R"({"SpecialToken": {"id": "s"}})"),
                           R"(, "special_tokens": {"s": {"ids": )", ListOf(32, "0"), "}}}")),
      "1024 tokens around"));
}

TEST(TokenizerLimits, ASearchTakesBoundedWork) {
  EXPECT_TRUE(Refuses(
      kTokenizer,
      TokenizerWith("added_tokens", StrCat(R"([{"id": 1, "content": ")", Times(513, "a"), "\"}]")),
      "more than 512 bytes"));
  EXPECT_TRUE(Refuses(
      kTokenizer,
      TokenizerWith(
          "pre_tokenizer",
          R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(a|aa)+[bc]"}})",
          Times(26, "a")),
      "match limit"));
}

TEST(TokenizerLimits, ALongRunOfMarksIsPutInOrder) {
  constexpr int kCount = 500'000;
  EXPECT_TRUE(Normalize("e" + Times(kCount, "\u0301\u0323"), NormalForm::kNfc) ==
              "\u1eb9" + Times(kCount - 1, "\u0323") + Times(kCount, "\u0301"));
  EXPECT_EQ(Normalize("\u0301\u0300\u0323\ud55c\ufdfa", NormalForm::kNfd),
            "\u0323\u0301\u0300\u1112\u1161\u11ab\ufdfa");
  EXPECT_EQ(Normalize("\u1112\u1161\u11ab\ufb01", NormalForm::kNfkc), "\ud55cfi");
  EXPECT_EQ(Normalize("\ufdfa", NormalForm::kNfkd).size(), 33);
}

// Does `work` up to 10^10 times, with `s` and `t` two equal strings of 8 MB.
std::string Repeatedly(std::string_view work, std::string_view before = "") {
  return StrCat("{% set s = 'a' * 1000 * 8000 %}{% set t = s ~ '' %}{% set r = range(100000) %}",
                before, "{% for i in r %}{% for j in r %}{% set x = ", work,
                " %}{% endfor %}{% endfor %}");
}

TEST(JinjaLimits, WorkThatMakesNothingIsChargedToo) {
  EXPECT_TRUE(Refuses(kJinja, Repeatedly("d[t]", "{% set d = {s: 1} %}"), "steps"));
  EXPECT_TRUE(Refuses(kJinja, Repeatedly("'b'.strip(s)"), "steps"));
  EXPECT_TRUE(Refuses(kJinja, Repeatedly("1 | tojson(indent=s)"), "steps"));
  EXPECT_TRUE(Refuses(kJinja, Repeatedly("''.join(e)", "{% set e = [''] * 1000000 %}"), "steps"));
}

TEST(JinjaLimits, ASearchTakesLinearTime) {
  EXPECT_EQ(kJinja.run("{% set s = 'a' * 1000 * 20000 %}{% set p = 'a' * 1000 * 10000 ~ 'b' %}"
                       "{% if p in s or s.find(p) + s.rfind(p) != -2 or s.count(p) or "
                       "s.rsplit(p) != [s] or s.replace(p, '') != s %}"
                       "{{ raise_exception('found') }}{% endif %}"),
            absl::OkStatus());
}

TEST(JinjaLimits, FiltersAndNamesHaveThem) {
  EXPECT_TRUE(Refuses(kJinja, "{{ 'a' | map(*(['map'] * 20000)) }}", "nested more than 64"));
  EXPECT_TRUE(Refuses(kJinja, StrCat("{{ ", Times(257, "n"), " }}"), "more than 256 bytes"));
}

TEST(ChatLimits, MessagesCallsAndGenerationsAreCounted) {
  const auto chat = [](std::string_view source, std::string_view messages) {
    return StrCat(source, kNextPart, messages);
  };
  constexpr std::string_view kShown = "{% for m in messages %}{{ m.content }}{% endfor %}";
  constexpr std::string_view kQuestion = R"({"role": "user", "content": "q"})";
  EXPECT_EQ(kChatTemplate.run(chat(kShown, ListOf(4096, kQuestion))), absl::OkStatus());
  EXPECT_TRUE(Refuses(kChatTemplate, chat(kShown, ListOf(4097, kQuestion)), "4096 messages"));
  EXPECT_TRUE(Refuses(kChatTemplate,
                      chat(kShown, StrCat(R"([{"role": "assistant", "tool_calls": )",
                                          ListOf(4097, R"({"name": "f"})"), "}]")),
                      "4096 tool calls"));
  EXPECT_TRUE(
      Refuses(kChatTemplate,
              chat("{% for i in range(8193) %}{% generation %}a{% endgeneration %}{% endfor %}",
                   ListOf(1, kQuestion)),
              "8192 generation blocks"));
}

TEST(RowLimits, AColumnsNameIsShort) {
  EXPECT_EQ(kRows.run(StrCat("1text,x", Times(511, "é"), "\na,b\n")), absl::OkStatus());
  EXPECT_TRUE(Refuses(kRows, StrCat("1text,x", Times(512, "é"), "\na,b\n"), "1024 bytes"));
}

}  // namespace
}  // namespace zerod::fuzz
