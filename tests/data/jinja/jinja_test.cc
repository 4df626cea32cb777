#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_cat.h"
#include "data/jinja/template.h"
#include "data/tokenizer/unicode.h"
#include "storage/files.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"

namespace zerod::jinja {
namespace {

using Json = nlohmann::ordered_json;

// Templates with what Jinja makes of them, or null if it fails. A cross-check holds it to that.
const Json& Cases() {
  static const Json cases =
      Json::parse(ReadFile(SourcePath("tests/fixtures/jinja_cases.json")).value());
  return cases;
}

absl::StatusOr<std::string> Render(std::string_view source) {
  static const Value given = FromJson(Cases().at("variables")).value();
  Variables variables;
  for (const Value& name : given.keys()) variables.emplace_back(name.string(), *given.Find(name));
  const absl::StatusOr<Template> compiled = Template::Compile(source, "t");
  if (!compiled.ok()) return compiled.status();
  const absl::StatusOr<Rendering> rendering = compiled->Render(variables);
  if (!rendering.ok()) return rendering.status();
  return rendering->text;
}

testing::AssertionResult Refuses(std::string_view source, std::string_view message) {
  return FailsWith(Render(source).status(), message);
}

std::string Times(int count, std::string_view text) {
  std::string out;
  for (int i = 0; i < count; ++i) out += text;
  return out;
}

TEST(JinjaTest, WritesWhatJinjaWritesAndFailsWhereItFails) {
  for (const Json& one : Cases().at("cases")) {
    const auto source = one.at(0).get<std::string>();
    if (one.at(1).is_null()) {
      EXPECT_TRUE(Refuses(source, "t, line 1: ")) << source;
    } else {
      EXPECT_EQ(Render(source).value_or("an error"), one.at(1).get<std::string>()) << source;
    }
  }
}

TEST(JinjaTest, AnErrorNamesItsLine) {
  EXPECT_TRUE(Refuses("a\n{# b\n#}\n{{ raise_exception('no ' ~ 1) }}", "t, line 4: no 1"));
  EXPECT_TRUE(
      Refuses("{{ 'a\nb' ~\n user.name }}", "line 3: cannot take 'name' from the undefined"));
  EXPECT_TRUE(
      Refuses("{% macro f() %}\n{{ 1 // 0 }}{% endmacro %}\n{{ f() }}", "line 2: division"));
  EXPECT_TRUE(Refuses("\n{% for a in b %}\n\n", "line 2: this tag has no 'endfor'"));
  EXPECT_TRUE(Refuses("\r\n\r\n{{ 1 2 }}", "line 3: expected '}}', but got '2'"));
  EXPECT_TRUE(Refuses("\n\xff", "line 2: the text is not UTF-8"));
}

TEST(JinjaTest, WhatIsMissingIsRefusedByName) {
  EXPECT_TRUE(Refuses("{% include 'a' %}", "the tag 'include' is not supported"));
  EXPECT_TRUE(Refuses("{{ 1 | wordwrap }}", "the filter 'wordwrap' is not supported"));
  EXPECT_TRUE(Refuses("{{ 1 is filter }}", "the test 'filter' is not supported"));
  EXPECT_TRUE(Refuses("{{ 'a'.zfill(2) }}", "the method 'zfill' of a string is not supported"));
  EXPECT_TRUE(Refuses("{{ 1 | int(base=2) }}", "the argument 'base' is not supported"));
  EXPECT_TRUE(Refuses("{{ 2 ** 64 }}", "more than 64 bits"));
  EXPECT_EQ(Render("{% if 0 %}{{ 1 | wordwrap }}{% endif %}a").value(), "a");
}

TEST(JinjaTest, TheDateNeverChanges) {
  EXPECT_EQ(Render("{{ strftime_now('%a %d %b %Y %H:%M') }}").value(), "Wed 01 Jan 2025 00:00");
}

TEST(JinjaTest, ARunawayTemplateMeetsALimit) {
  const auto repeatedly = [](std::string_view first, std::string_view next) {
    return absl::StrCat("{% set n = namespace(v=", first, ") %}{% for i in range(1000) %}",
                        "{% set n.v = ", next, " %}{% endfor %}");
  };
  EXPECT_TRUE(Refuses(repeatedly("'a'", "n.v ~ n.v"), "64 MiB"));
  EXPECT_TRUE(Refuses(repeatedly("1", "[n.v, n.v]"), "64 MiB"));
  EXPECT_TRUE(Refuses(repeatedly("1", "[n.v]"), "nested more than 200"));
  EXPECT_TRUE(Refuses("{{ 'ab' * 2 ** 62 }}", "64 MiB"));
  EXPECT_TRUE(
      Refuses("{% set a = 'a' * 9999 %}{% for i in range(9999) %}{{ a }}{% endfor %}", "64 MiB"));
  EXPECT_TRUE(
      Refuses("{% set r = range(99999) %}{% for a in r %}{{ -1 in r }}{% endfor %}", "steps"));
  EXPECT_TRUE(Refuses("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested more than 64"));
  for (const std::string_view opener : {"(", "[", "not ", "-", "1 + ", "a[", "1 if 1 else "}) {
    EXPECT_TRUE(Refuses(absl::StrCat("{{ ", Times(50'000, opener), "1 }}"), "nested")) << opener;
  }
  EXPECT_TRUE(Refuses(Times(50'000, "{% if 1 %}"), "nested"));
  EXPECT_TRUE(Refuses(std::string(2 << 20, 'a'), "larger than 1 MiB"));
}

TEST(JinjaTest, ADamagedTemplateGivesTextOrAnErrorWithALine) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  const Json& cases = Cases().at("cases");
  const auto any_source = [&] {
    return cases.at(random() % cases.size()).at(0).get<std::string>();
  };
  for (int i = 0; i < 10'000; ++i) {
    std::string source = any_source();
    const std::string other = any_source();
    const std::string patch = other.substr(random() % other.size()).substr(0, random() % 8);
    const size_t place = random() % source.size();
    source.replace(place, random() % 8, patch);
    if (i % 8 == 0) source.resize(std::min(source.size(), place));
    const absl::StatusOr<std::string> text = Render(source);
    if (text.ok()) {
      ASSERT_EQ(ValidUtf8Length(*text), text->size()) << source;
    } else {
      ASSERT_TRUE(FailsWith(text.status(), "t, line ")) << source;
      ASSERT_FALSE(FailsWith(text.status(), "t, line 0")) << source;
    }
  }
}

}  // namespace
}  // namespace zerod::jinja
