#include "data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "data/tokenizer/unicode.h"

namespace zerod {
namespace {

// How often a match may backtrack. A tokenizer's pattern does a few times for each byte.
uint32_t MatchLimit(std::string_view text) {
  return std::min<size_t>(10'000 + 64 * text.size(), 10'000'000);
}

PCRE2_SPTR CodeUnits(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string ErrorText(int code) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(code, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

absl::StatusOr<std::string> ToPcre2(std::string_view expression) {
  const auto refuse = [&](std::string_view syntax) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", syntax, "' in the pattern ", expression, " is not supported"));
  };
  std::string out;
  bool in_class = false;
  bool in_property = false;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view rest = expression.substr(i);
    if (rest[0] == '\\' && rest.size() > 1) {
      const char escaped = expression[++i];
      in_property = escaped == 'p' || escaped == 'P';
      if (escaped == 's' || escaped == 'S') {
        // PCRE2's \s also takes U+180E, which Unicode no longer counts as space.
        out += escaped == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
      } else if (absl::ascii_isalnum(escaped) && !absl::StrContains("pPdDrntf", escaped)) {
        return refuse(rest.substr(0, 2));
      } else {
        out += rest.substr(0, 2);
      }
      continue;
    }
    // To Oniguruma these are a nested class, an intersection, a repeated repeat and dot-all.
    if (in_class && rest[0] == '[') return refuse("[[");
    if (in_class && rest.starts_with("&&")) return refuse("&&");
    if (!in_class && !in_property && rest.starts_with("}+")) return refuse("}+");
    if (!in_class && rest.starts_with("(?m")) return refuse("(?m");
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
    if (rest[0] == '}') in_property = false;
    out += rest[0];
  }
  return out;
}

}  // namespace

absl::StatusOr<Pattern> Pattern::Compile(std::string_view expression) {
  ZEROD_ASSIGN_OR_RETURN(const std::string translated, ToPcre2(expression));
  return FromPcre2(translated, PCRE2_UCP | PCRE2_MULTILINE);
}

absl::StatusOr<Pattern> Pattern::Literal(std::string_view text) {
  return FromPcre2(text, PCRE2_LITERAL);
}

absl::StatusOr<Pattern> Pattern::FromPcre2(std::string_view expression, unsigned options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  Pattern pattern;
  pattern.code_.reset(pcre2_compile(CodeUnits(expression), expression.size(), PCRE2_UTF | options,
                                    &error, &offset, nullptr));
  if (pattern.code_ == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the pattern ", expression, " is not valid: ", ErrorText(error)));
  }
  // Where executable memory is forbidden this fails, and the interpreter gives the same matches.
  pattern.is_native_ = pcre2_jit_compile(pattern.code_.get(), PCRE2_JIT_COMPLETE) == 0;
  return pattern;
}

absl::Status Pattern::Split(std::string_view text,
                            absl::FunctionRef<absl::Status(std::string_view, bool)> visit) const {
  // Holds a match only until it is visited, so that `visit` may split too.
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  thread_local const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
  const auto search = is_native_ ? pcre2_jit_match : pcre2_match;
  size_t visited = 0;
  for (size_t from = 0; from < text.size();) {
    pcre2_set_match_limit(context.get(), MatchLimit(text));
    const int result = search(code_.get(), CodeUnits(text), text.size(), from, PCRE2_NO_UTF_CHECK,
                              match.get(), context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the tokenizer's pattern cannot split this text: ", ErrorText(result)));
    }
    const size_t begin = range[0];
    const size_t end = range[1];
    if (begin > visited) ZEROD_RETURN_IF_ERROR(visit(text.substr(visited, begin - visited), false));
    if (end > begin) ZEROD_RETURN_IF_ERROR(visit(text.substr(begin, end - begin), true));
    visited = end;
    from = end > begin ? end : end + 1;
    while (from < text.size() && IsContinuationByte(text[from])) ++from;
  }
  return visited < text.size() ? visit(text.substr(visited), false) : absl::OkStatus();
}

void Pattern::Free::operator()(pcre2_code* code) const { pcre2_code_free(code); }

}  // namespace zerod
