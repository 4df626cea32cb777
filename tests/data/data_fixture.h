#ifndef ZEROD_TESTS_DATA_DATA_FIXTURE_H_
#define ZEROD_TESTS_DATA_DATA_FIXTURE_H_

#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "data/prepare_data.h"
#include "data/token_cache.h"
#include "tests/support/fails_with.h"
#include "tests/support/model_fixture.h"
#include "tests/support/temp_dir.h"

namespace zerod {

using Lines = std::vector<std::string>;

inline Lines RowsOf(const TokenCache& cache) {
  Lines rows;
  for (int64_t i = 0; i < cache.rows(); ++i) {
    rows.push_back(absl::StrCat(absl::StrJoin(cache.Row(i).ids, " "), " | ",
                                absl::StrJoin(cache.Row(i).labels, " ")));
  }
  return rows;
}

// The fixture's tokens are bytes, so rows can be read as text. The end of a text shows as $.
inline char Shown(int32_t id) { return id == 256 ? '$' : static_cast<char>(id); }

// With its targets in [], and | between its examples.
inline std::string Marked(TokenRow row) {
  std::string text;
  bool open = false;
  for (size_t i = 0, example = 1; i < row.ids.size(); ++i) {
    const bool target = i > 0 && row.labels[i] != kNoTarget;
    if (target) {
      EXPECT_EQ(row.labels[i], row.ids[i]);
    }
    if (target != open) text += target ? '[' : ']';
    open = target;
    if (example < row.starts.size() && std::cmp_equal(row.starts[example], i)) {
      text += '|';
      ++example;
    }
    text += Shown(row.ids[i]);
  }
  return open ? text + ']' : text;
}

class DataTest : public testing::Test {
 protected:
  absl::Status Prepare(const std::filesystem::path& data, const PrepareOptions& options = {}) {
    request_.data = data;
    ZEROD_ASSIGN_OR_RETURN(prepared_, PrepareData(request_, dir_ / "out/cache", options));
    warnings_ = absl::StrJoin(prepared_.warnings, "\n");
    return absl::OkStatus();
  }

  TokenCache Cache(const std::filesystem::path& data) {
    EXPECT_EQ(Prepare(data), absl::OkStatus());
    return TokenCache::Open(dir_ / "out/cache").value();
  }

  Lines TextRows(const std::filesystem::path& data) {
    const TokenCache cache = Cache(data);
    Lines rows(cache.rows());
    for (int64_t i = 0; i < cache.rows(); ++i) {
      for (const int32_t id : cache.Row(i).labels) rows[i] += Shown(id);
    }
    return rows;
  }

  Lines MarkedRows(const std::filesystem::path& data) {
    const TokenCache cache = Cache(data);
    Lines rows;
    for (int64_t i = 0; i < cache.rows(); ++i) rows.push_back(Marked(cache.Row(i)));
    return rows;
  }

  Lines JsonRows(std::string_view content) { return RowsOf(Cache(dir_.Write("a.jsonl", content))); }

  testing::AssertionResult Warned(std::string_view part) const {
    if (absl::StrContains(warnings_, part)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "no '" << part << "' in:\n" << warnings_;
  }

  // A message shows as "role: content$".
  void AddChatTemplate() const {
    dir_.Write("model/tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
    dir_.Write("model/chat_template.jinja",
               "{% if tools %}tools: {{ tools | tojson }};{% endif %}"
               "{% for m in messages %}{{ m.role }}: {{ m.content }}"
               "{% if m.tool_calls is defined %}{{ m.tool_calls[0].function | tojson }}{% endif %}"
               "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}");
  }

  TempDir dir_;
  DataRequest request_{.model_dir = ModelFixture::Gpt2().Write(dir_ / "model"),
                       .vocab = 257,
                       .eos_token = 256,
                       .text_row_tokens = 8,
                       .max_row_tokens = 4,
                       .example_row_tokens = 256,
                       .pack = false,
                       .threads = 2};
  PreparedData prepared_;
  std::string warnings_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_DATA_DATA_FIXTURE_H_
