// The part of Jinja that chat templates use, with the settings and the additions of
// `transformers`. docs/tokenizers.md lists it.

#ifndef ZEROD_DATA_JINJA_TEMPLATE_H_
#define ZEROD_DATA_JINJA_TEMPLATE_H_

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "data/jinja/syntax.h"
#include "data/jinja/value.h"
#include "data/tokenizer/encoding.h"

namespace zerod::jinja {

using Variables = std::vector<std::pair<std::string_view, Value>>;

struct Rendering {
  // What one iteration of a loop wrote, for an item that has a tag.
  struct Iteration {
    int tag = 0;
    Span span;
  };

  std::string text;
  std::vector<Span> generations;      // The blocks of {% generation %}, in order.
  std::vector<Iteration> iterations;  // But for those in a macro, or a block whose text is a value.
};

// Thread-safe. An error is InvalidArgument and begins with "NAME, line N: ".
class Template {
 public:
  // Renders a template that uses something else. `why` says what.
  using Fallback = std::function<absl::StatusOr<Rendering>(const Variables&, std::string_view why)>;

  static absl::StatusOr<Template> Compile(std::string_view source, std::string name,
                                          Fallback fallback = nullptr);

  absl::StatusOr<Rendering> Render(const Variables& variables) const;

  bool has_generation_tag() const { return has_generation_tag_; }
  const std::string& name() const { return name_; }

 private:
  std::string name_;
  Block body_;
  Fallback fallback_;
  absl::Status uncompiled_;  // Why `fallback_` must do it all.
  bool has_generation_tag_ = false;
};

absl::StatusOr<Value> FromJson(const nlohmann::ordered_json& json);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_TEMPLATE_H_
