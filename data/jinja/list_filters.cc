// The filters that go through a list, or through whatever else a loop can.

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/numbers.h"
#include "data/jinja/budget.h"
#include "data/jinja/builtins.h"
#include "data/jinja/format.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_text.h"

namespace zerod::jinja {
namespace {

using Kind = Value::Kind;
using Items = std::vector<Value>;

// Follows a path such as "function.name". No path gives the item itself.
Value Follow(Runtime& runtime, Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is_string()) return GetItem(runtime, item, path);
  for (const std::string_view part : Split(path.string(), ".", -1)) {
    Charge(1);
    int64_t index = 0;
    item = GetItem(runtime, item,
                   absl::SimpleAtoi(part, &index) ? Value::Int(index) : Value::Text(part));
  }
  return item;
}

// What items are ordered and told apart by.
Items Keys(Runtime& runtime, const Items& items, const Value& path, const Value& case_sensitive) {
  Items keys;
  for (const Value& item : items) {
    Value& key = keys.emplace_back(Follow(runtime, item, path));
    if (key.is_string() && !case_sensitive.IsTrue()) {
      key = Value::String(ChangeCase(key.string(), Case::kLower));
    }
  }
  return keys;
}

Value SortBy(const Items& items, const Items& keys, bool reverse) {
  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, [&](size_t a, size_t b) { return Compare(reverse ? ">" : "<", keys[a], keys[b]); });
  Items sorted;
  sorted.reserve(order.size());
  for (const size_t i : order) sorted.push_back(items[i]);
  return Value::List(std::move(sorted));
}

// The arguments for the filter or test that positional argument `index` names.
Arguments After(const Arguments& arguments, size_t index) {
  Charge(arguments.positional.size() + 2 * arguments.named.size());
  return {{arguments.positional.begin() + index + 1, arguments.positional.end()}, arguments.named};
}

Value Map(Runtime& runtime, const Items& items, const Arguments& arguments) {
  Items mapped;
  mapped.reserve(items.size());
  if (arguments.positional.empty()) {
    const auto [path, fallback] = arguments.Bind("attribute", "default");
    if (path.is_absent()) Fail("map needs a filter or an attribute");
    for (const Value& item : items) {
      const Value found = Follow(runtime, item, path);
      mapped.push_back(found.is(Kind::kUndefined) && !fallback.is_absent() ? fallback : found);
    }
  } else {
    const Arguments rest = After(arguments, 0);
    for (const Value& item : items) {
      mapped.push_back(ApplyFilter(runtime, arguments.positional[0].string(), item, rest));
    }
  }
  return Value::List(std::move(mapped), Kind::kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value Select(Runtime& runtime, const Items& items, const Arguments& arguments) {
  const Items& given = arguments.positional;
  if (kByAttribute && given.empty()) Fail("the name of the attribute is missing");
  constexpr size_t kTest = kByAttribute ? 1 : 0;
  const bool has_test = given.size() > kTest;
  const Arguments rest = has_test ? After(arguments, kTest) : Arguments();
  Items kept;
  for (const Value& item : items) {
    const Value subject = kByAttribute ? Follow(runtime, item, given[0]) : item;
    const bool passes =
        has_test ? ApplyTest(given[kTest].string(), subject, rest) : subject.IsTrue();
    if (passes == kKeep) kept.push_back(item);
  }
  return Value::List(std::move(kept), Kind::kGenerator);
}

Value JoinItems(Runtime& runtime, const Items& items, const Arguments& arguments) {
  const auto [separator, path] = arguments.Bind("d", "attribute");
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) AppendText(separator, text);
    AppendText(Follow(runtime, item, path), text);
  }
  return Value::String(std::move(text));
}

Value Sort(Runtime& runtime, const Items& items, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.Bind("reverse", "case_sensitive", "attribute");
  return SortBy(items, Keys(runtime, items, path, case_sensitive), reverse.IsTrue());
}

Value SortPairs(Runtime& runtime, const Items& pairs, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.Bind("case_sensitive", "by", "reverse");
  const Value path = Value::Int(by == Value::Text("value") ? 1 : 0);
  return SortBy(pairs, Keys(runtime, pairs, path, case_sensitive), reverse.IsTrue());
}

Value Unique(Runtime& runtime, const Items& items, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.Bind("case_sensitive", "attribute");
  const Items keys = Keys(runtime, items, path, case_sensitive);
  Items kept;
  for (auto key = keys.begin(); key != keys.end(); ++key) {
    const auto first = std::find(keys.begin(), key, *key);
    if (first == key) kept.push_back(items[key - keys.begin()]);
  }
  return Value::List(std::move(kept), Kind::kGenerator);
}

template <bool kLeast>
Value Extreme(Runtime& runtime, const Items& items, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.Bind("case_sensitive", "attribute");
  if (items.empty()) return {};
  const Items keys = Keys(runtime, items, path, case_sensitive);
  const auto found =
      kLeast ? std::ranges::min_element(keys, Less) : std::ranges::max_element(keys, Less);
  return items[found - keys.begin()];
}

Value Sum(Runtime& runtime, const Items& items, const Arguments& arguments) {
  const auto [path, start] = arguments.Bind("attribute", "start");
  Value sum = start.is_absent() ? Value::Int(0) : start;
  for (const Value& item : items) {
    sum = Calculate("+", sum, Follow(runtime, item, path));
  }
  return sum;
}

using ListFilter = Value (*)(Runtime&, const Items&, const Arguments&);
constexpr std::pair<std::string_view, ListFilter> kListFilters[] = {
    {"list", [](Runtime&, const Items& items, const Arguments&) { return Value::List(items); }},
    {"first", [](Runtime&, const Items& items,
                 const Arguments&) { return items.empty() ? Value() : items.front(); }},
    {"last", [](Runtime&, const Items& items,
                const Arguments&) { return items.empty() ? Value() : items.back(); }},
    {"reverse",
     [](Runtime&, const Items& items, const Arguments&) {
       return Value::List(Items(items.rbegin(), items.rend()), Kind::kGenerator);
     }},
    {"join", JoinItems},
    {"map", Map},
    {"select", Select<true, false>},
    {"reject", Select<false, false>},
    {"selectattr", Select<true, true>},
    {"rejectattr", Select<false, true>},
    {"sort", Sort},
    {"dictsort", SortPairs},
    {"unique", Unique},
    {"min", Extreme<true>},
    {"max", Extreme<false>},
    {"sum", Sum}};

}  // namespace

Value ApplyListFilter(Runtime& runtime, std::string_view name, const Value& input,
                      const Arguments& arguments) {
  if (name == "reverse" && input.is_string()) {
    return Slice(input, Value::None(), Value::None(), Value::Int(-1));
  }
  // These go through nothing, and do not fail, if their input is false.
  if (!input.IsTrue() &&
      (name == "map" || name.starts_with("select") || name.starts_with("reject"))) {
    return Value::List({}, Kind::kGenerator);
  }
  for (const auto& [known, filter] : kListFilters) {
    if (known != name) continue;
    const Value all = name == "dictsort" ? Value::List(Pairs(input)) : Iterable(input);
    Charge(all.items().size());
    return filter(runtime, all.items(), arguments);
  }
  Fail("the filter '", name, "' is not supported");
}

}  // namespace zerod::jinja
