// The functions that every template sees.

#include <ctime>
#include <utility>

#include "data/jinja/budget.h"
#include "data/jinja/builtins.h"
#include "data/jinja/format.h"

namespace zerod::jinja {
namespace {

class Namespace : public Object {
 public:
  explicit Namespace(DictBuilder attributes) : attributes_(std::move(attributes)) {}

  std::string_view Describe() const override { return "a namespace"; }

  Value Get(std::string_view name) override {
    const Value* found = Find(name);
    return found != nullptr ? *found : Value();
  }

  void Set(std::string_view name, const Value& value) override {
    if (Value* found = Find(name)) {
      *found = value;
    } else {
      attributes_.Set(Value::Text(name), value);
    }
  }

 private:
  Value* Find(std::string_view name) {
    for (size_t i = 0; i < attributes_.keys.size(); ++i) {
      if (SameText(attributes_.keys[i].string(), name)) return &attributes_.items[i];
    }
    return nullptr;
  }

  DictBuilder attributes_;
};

DictBuilder Entries(const Arguments& arguments) {
  if (arguments.positional.size() > 1) Fail("too many arguments");
  DictBuilder entries;
  for (const Value& first : arguments.positional) {
    if (first.is(Value::Kind::kDict)) {
      Charge(2 * first.keys().size());
      entries = {first.keys(), first.items()};
      continue;
    }
    for (const Value& pair : first.items()) {
      if (pair.items().size() != 2) Fail("a dict is made of pairs");
      entries.Set(pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) entries.Set(Value::Text(name), value);
  return entries;
}

Value MakeDict(Runtime& /*runtime*/, const Arguments& arguments) {
  return Entries(arguments).Finish();
}

Value MakeNamespace(Runtime& runtime, const Arguments& arguments) {
  return Value::Of(runtime.Make<Namespace>(Entries(arguments)));
}

Value Range(Runtime& /*runtime*/, const Arguments& arguments) {
  const auto [first, second, third] = arguments.Bind("start", "stop", "step");
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = (has_start ? second : first).integer();
  const int64_t step = third.is_absent() ? 1 : third.integer();
  if (step == 0) Fail("a range's step is zero");
  std::vector<Value> numbers;
  for (int64_t i = has_start ? first.integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (std::ssize(numbers) == kMaxRange) Fail("a range has more than ", kMaxRange, " numbers");
    numbers.push_back(Value::Int(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::List(std::move(numbers));
}

Value Raise(Runtime& /*runtime*/, const Arguments& arguments) {
  Fail(ToText(arguments.Bind("message")[0]));
}

// It is always the start of 2025, so that the same data always gives the same tokens.
Value FormatNow(Runtime& /*runtime*/, const Arguments& arguments) {
  const auto [format] = arguments.Bind("format");
  std::tm now{};
  now.tm_year = 2025 - 1900;
  now.tm_mday = 1;
  now.tm_wday = 3;
  now.tm_isdst = -1;  // No zone.
  char text[1024];
  ChargeForBytes(sizeof(text));
  const size_t size = std::strftime(text, sizeof(text), format.string().c_str(), &now);
  if (size == 0 && format.IsTrue()) Fail("strftime_now() gives nothing, or too much");
  return Value::Text({text, size});
}

constexpr std::pair<std::string_view, Value (*)(Runtime&, const Arguments&)> kGlobals[] = {
    {"dict", MakeDict},
    {"namespace", MakeNamespace},
    {"raise_exception", Raise},
    {"range", Range},
    {"strftime_now", FormatNow}};

}  // namespace

Value FindGlobal(Runtime& runtime, std::string_view name) {
  for (const auto& [known, function] : kGlobals) {
    if (known != name) continue;
    return Value::Of(
        runtime.Make<Function>([&runtime, body = function](const Arguments& arguments) {
          return body(runtime, arguments);
        }));
  }
  return {};
}

}  // namespace zerod::jinja
