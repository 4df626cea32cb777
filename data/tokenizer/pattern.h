// A tokenizer's regular expression: written for Oniguruma, and run by PCRE2. Thread-safe.

#ifndef ZEROD_DATA_TOKENIZER_PATTERN_H_
#define ZEROD_DATA_TOKENIZER_PATTERN_H_

#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace zerod {

class Pattern {
 public:
  // Syntax that the two libraries read differently is translated or refused.
  static absl::StatusOr<Pattern> Compile(std::string_view expression);
  static absl::StatusOr<Pattern> Literal(std::string_view text);

  // Visits, in order, the matches in valid UTF-8 and the stretches between them. None is empty.
  absl::Status Split(std::string_view text,
                     absl::FunctionRef<absl::Status(std::string_view, bool is_match)> visit) const;

 private:
  struct Free {
    void operator()(pcre2_real_code_8* code) const;
  };

  static absl::StatusOr<Pattern> FromPcre2(std::string_view expression, unsigned options);

  std::unique_ptr<pcre2_real_code_8, Free> code_;
  bool is_native_ = false;  // Compiled to machine code.
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_PATTERN_H_
