// The methods of strings, dicts and lists. As in the sandbox of `transformers`, there is none that
// changes its object.

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "data/jinja/budget.h"
#include "data/jinja/builtins.h"
#include "data/jinja/format.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_text.h"

namespace zerod::jinja {
namespace {

using Kind = Value::Kind;
using Entry = std::pair<std::string_view, Method>;

CharacterSet OptionalString(const Value& value) {
  return value.is_absent() ? CharacterSet() : CharacterSet(value.string());
}

int64_t OptionalLimit(const Value& value) { return value.is_absent() ? -1 : value.integer(); }

Value ToList(const std::vector<std::string_view>& parts) {
  std::vector<Value> items;
  items.reserve(parts.size());
  for (const std::string_view part : parts) items.push_back(Value::Text(part));
  return Value::List(std::move(items));
}

template <auto kStrip>
Value StripMethod(const Value& self, const Arguments& arguments) {
  const auto [characters] = arguments.Bind("chars");
  return Value::Text(kStrip(self.string(), OptionalString(characters)));
}

template <auto kSplit>
Value SplitMethod(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.Bind("sep", "maxsplit");
  return ToList(kSplit(self.string(), OptionalString(separator), OptionalLimit(limit)));
}

template <Case kCase>
Value CaseMethod(const Value& self, const Arguments& arguments) {
  arguments.Bind();
  return Value::String(ChangeCase(self.string(), kCase));
}

template <bool kAtStart>
Value HasAffix(const Value& self, const Arguments& arguments) {
  const auto [affix] = arguments.Bind("affix");
  const auto has = [&](const Value& part) {
    return kAtStart ? self.string().starts_with(part.string())
                    : self.string().ends_with(part.string());
  };
  return Value::Bool(affix.is(Kind::kTuple) ? std::ranges::any_of(affix.items(), has) : has(affix));
}

template <bool kAtStart>
Value RemoveAffix(const Value& self, const Arguments& arguments) {
  if (!HasAffix<kAtStart>(self, arguments).IsTrue()) return self;
  const size_t size = arguments.Bind("affix")[0].string().size();
  return Value::String(self.string().substr(kAtStart ? size : 0, self.string().size() - size));
}

template <bool kFirst>
Value Find(const Value& self, const Arguments& arguments) {
  const auto [part] = arguments.Bind("sub");
  const std::string_view text = self.string();
  const size_t found = kFirst ? FindFirst(text, part.string()) : FindLast(text, part.string());
  return Value::Int(found == std::string_view::npos ? -1 : CountCharacters(text.substr(0, found)));
}

Value Join(const Value& self, const Arguments& arguments) {
  const Value parts = Iterable(arguments.Bind("iterable")[0]);
  std::string text;
  for (const Value& part : parts.items()) {
    if (&part != parts.items().data()) text += self.string();
    text += part.string();
    CheckSize(text.size());
  }
  return Value::String(std::move(text));
}

constexpr Entry kStringMethods[] = {
    {"strip", StripMethod<Strip>},
    {"lstrip", StripMethod<StripLeft>},
    {"rstrip", StripMethod<StripRight>},
    {"split", SplitMethod<Split>},
    {"rsplit", SplitMethod<SplitFromRight>},
    {"startswith", HasAffix<true>},
    {"endswith", HasAffix<false>},
    {"removeprefix", RemoveAffix<true>},
    {"removesuffix", RemoveAffix<false>},
    {"lower", CaseMethod<Case::kLower>},
    {"upper", CaseMethod<Case::kUpper>},
    {"capitalize", CaseMethod<Case::kCapitalized>},
    {"title", CaseMethod<Case::kTitle>},
    {"find", Find<true>},
    {"rfind", Find<false>},
    {"join", Join},
    {"replace",
     [](const Value& self, const Arguments& arguments) {
       const auto [from, to, limit] = arguments.Bind("old", "new", "count");
       return Value::String(
           Replace(self.string(), from.string(), to.string(), OptionalLimit(limit)));
     }},
    {"count",
     [](const Value& self, const Arguments& arguments) {
       const auto [part] = arguments.Bind("sub");
       return Value::Int(std::ssize(Split(self.string(), part.string(), -1)) - 1);
     }},
    {"splitlines",
     [](const Value& self, const Arguments& arguments) {
       arguments.Bind();
       return ToList(SplitLines(self.string()));
     }},
    {"format",
     [](const Value& self, const Arguments& arguments) {
       return Value::String(FormatBraces(self.string(), arguments));
     }},
    {"isdigit",
     [](const Value& self, const Arguments&) {
       return Value::Bool(self.IsTrue() && std::ranges::all_of(self.string(), absl::ascii_isdigit));
     }},
    {"isspace", [](const Value& self, const Arguments&) {
       return Value::Bool(self.IsTrue() && Strip(self.string()).empty());
     }}};

constexpr Entry kDictMethods[] = {
    {"get",
     [](const Value& self, const Arguments& arguments) {
       const auto [key, fallback] = arguments.Bind("key", "default");
       if (const Value* found = self.Find(key)) return *found;
       return arguments.positional.size() < 2 ? Value::None() : fallback;
     }},
    {"items", [](const Value& self, const Arguments&) { return Value::List(Pairs(self)); }},
    {"keys", [](const Value& self, const Arguments&) { return Value::List(self.keys()); }},
    {"values", [](const Value& self, const Arguments&) { return Value::List(self.items()); }},
    {"copy", [](const Value& self, const Arguments&) { return self; }}};

constexpr Entry kListMethods[] = {
    {"index",
     [](const Value& self, const Arguments& arguments) {
       const std::vector<Value>& items = self.items();
       const auto found = std::find(items.begin(), items.end(), arguments.Bind("value")[0]);
       if (found == items.end()) Fail("the value is not in the list");
       return Value::Int(found - items.begin());
     }},
    {"count", [](const Value& self, const Arguments& arguments) {
       const std::vector<Value>& items = self.items();
       return Value::Int(std::count(items.begin(), items.end(), arguments.Bind("value")[0]));
     }}};

}  // namespace

Method FindMethod(const Value& owner, std::string_view name) {
  std::span<const Entry> methods;
  if (owner.is_string()) methods = kStringMethods;
  if (owner.is(Kind::kDict)) methods = kDictMethods;
  if (owner.is_list()) methods = kListMethods;
  const auto found = std::ranges::find(methods, name, &Entry::first);
  return found == methods.end() ? nullptr : found->second;
}

Value CallMethod(Method method, const Value& self, const Arguments& arguments) {
  if (self.is_string()) ChargeForBytes(self.weight());
  return method(self, arguments);
}

}  // namespace zerod::jinja
