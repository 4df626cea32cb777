#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "data/chat/chat_template.h"
#include "data/jinja/template.h"
#include "data/rows/row_json.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/unicode.h"
#include "tests/fuzz/targets.h"

namespace zerod::fuzz {
namespace {

bool IsText(std::string_view bytes) { return ValidUtf8Length(bytes) == bytes.size(); }

// tokenizer.json, tokenizer_config.json and a text.
std::vector<std::string> TokenizerSeeds() {
  constexpr std::string_view kText = "ab <s> a  b\n12 e\u0301\u0323é\ufb01 <r> cc.";
  return {absl::StrCat(R"({"normalizer": {"type": "NFKC"},
      "added_tokens": [{"id": 20, "content": "<r>", "lstrip": true, "rstrip": true},
                       {"id": 21, "content": "cc", "single_word": true, "special": true}],
      "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
        {"type": "Digits", "individual_digits": true},
        {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": " ?\\p{L}+|\\s+(?!\\S)|[^a]"}},
        {"type": "ByteLevel", "add_prefix_space": true, "use_regex": true}]},
      "model": {"type": "BPE", "ignore_merges": true, "merges": ["a b", ["Ġ", "a"]],
                "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3, "Ġa": 4, "1": 5}}})",
                       kNextPart, R"({"tokenizer_class": "GPT2TokenizerFast",
      "add_prefix_space": false, "additional_special_tokens": ["<s>"], "eos_token": "<e>"})",
                       kNextPart, kText),
          absl::StrCat(R"({"normalizer": {"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
      "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
      "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                         "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]},
      "model": {"byte_fallback": true, "fuse_unk": true, "unk_token": "<unk>", "merges": ["▁ a"],
                "vocab": {"<unk>": 0, "<s>": 1, "<0x0A>": 2, "▁": 3, "a": 4, "▁a": 5}}})",
                       kNextPart, R"({"legacy": true, "tokenizer_class": "PreTrainedTokenizerFast",
      "added_tokens_decoder": {"1": {"content": "<s>", "normalized": true}}})",
                       kNextPart, kText)};
}

absl::Status RunTokenizer(std::string_view input) {
  WriteScratch("tokenizer/tokenizer_config.json", Part(input, 1).empty() ? "{}" : Part(input, 1));
  const absl::StatusOr<Tokenizer> tokenizer =
      Tokenizer::LoadFolder(WriteScratch("tokenizer/tokenizer.json", Part(input, 0)).parent_path());
  ZEROD_RETURN_IF_ERROR(Verdict(tokenizer.status()));

  const std::string_view text = Part(input, 2);
  Encoding plain;
  ZEROD_RETURN_IF_ERROR(Verdict(tokenizer->Encode(text, plain)));
  for (const int32_t id : plain.ids) Require(id >= 0, "an id is not negative");

  const Span second_half[] = {{ValidUtf8Length(text.substr(0, text.size() / 2)), text.size()}};
  Encoding marked;
  std::vector<bool> marks;
  ZEROD_RETURN_IF_ERROR(Verdict(tokenizer->EncodeAndMark(text, second_half, marked, marks)));
  Require(marked.ids == plain.ids && marks.size() == plain.ids.size(), "marking changes no token");

  // A search for a cut is slow, so only some inputs get one.
  if (!text.ends_with('.')) return absl::OkStatus();
  std::string longer;
  while (longer.size() < 1040) longer += text;
  const absl::StatusOr<size_t> cut = tokenizer->FindCut(longer);
  ZEROD_RETURN_IF_ERROR(Verdict(cut.status()));
  Require(IsText(longer.substr(*cut)), "a cut lies between two characters");
  return absl::OkStatus();
}

const RowJson& JinjaCases() {
  static const RowJson cases = [] {
    int64_t line = 0;
    return ParseRowJson(SourceFile("tests/fixtures/jinja_cases.json"), line).value();
  }();
  return cases;
}

std::vector<std::string> JinjaSeeds() {
  std::vector<std::string> seeds;
  for (const RowJson& one : JinjaCases().at("cases")) {
    if (!one.at(1).is_null()) seeds.push_back(one.at(0).get_ref<const std::string&>());
  }
  return seeds;
}

absl::Status RunJinja(std::string_view input) {
  static const jinja::Value given = jinja::FromJson(JinjaCases().at("variables")).value();
  jinja::Variables variables;
  for (const jinja::Value& name : given.keys()) {
    variables.emplace_back(name.string(), *given.Find(name));
  }
  const absl::StatusOr<jinja::Template> compiled = jinja::Template::Compile(input, "t");
  ZEROD_RETURN_IF_ERROR(Verdict(compiled.status()));
  const absl::StatusOr<jinja::Rendering> rendering = compiled->Render(variables);
  ZEROD_RETURN_IF_ERROR(Verdict(rendering.status()));
  Require(IsText(rendering->text), "a rendering is UTF-8");
  return absl::OkStatus();
}

// A template, and the messages.
std::vector<std::string> ChatSeeds() {
  constexpr std::string_view kMessages = R"([{"role": "system", "content": "é"},
      {"role": "user", "content": "q"}, {"role": "assistant", "content": " a\n"},
      {"role": "user", "content": "r"}, {"role": "assistant", "content": "f",
       "tool_calls": [{"function": {"name": "f"}}]}])";
  std::vector<std::string> seeds = {
      "{% for m in messages %}<{{ m.role }}>\n{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
      "{% if add_generation_prompt %}<assistant>\n{% endif %}",
      "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
      "{% endgeneration %}{% else %}[{{ m['content'] }}]{% endif %}{% endfor %}",
      "{% macro show(m) %}{{ m.role }}: {{ m.content }};{% endmacro %}{% for i in "
      "range(messages | length) %}{{ show(messages[i]) }}{% endfor %}"};
  for (std::string& seed : seeds) absl::StrAppend(&seed, kNextPart, kMessages);
  return seeds;
}

absl::Status RunChatTemplate(std::string_view input) {
  static const Tokenizer tokenizer = Tokenizer::LoadFolder(ModelDir()).value();
  int64_t line = 0;
  ZEROD_ASSIGN_OR_RETURN(const RowJson messages, ParseRowJson(Part(input, 1), line));
  const absl::StatusOr<ChatTemplate> chat_template =
      ChatTemplate::Load(ModelDir(), tokenizer, WriteScratch("chat.jinja", Part(input, 0)));
  ZEROD_RETURN_IF_ERROR(Verdict(chat_template.status()));
  const absl::StatusOr<ChatEncoding> chat = chat_template->Encode(messages, nullptr);
  ZEROD_RETURN_IF_ERROR(Verdict(chat.status()));
  Require(chat->is_target.size() == chat->ids.size(), "each token is a target or not");
  Require(tokenizer.Decode(chat->ids) == chat->text, "the tokens spell the text");
  return absl::OkStatus();
}

}  // namespace

const Target kTokenizer = {"tokenizer", TokenizerSeeds, RunTokenizer};
const Target kJinja = {"jinja", JinjaSeeds, RunJinja};
const Target kChatTemplate = {"chat_template", ChatSeeds, RunChatTemplate};

}  // namespace zerod::fuzz
