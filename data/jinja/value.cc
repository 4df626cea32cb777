#include "data/jinja/value.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "data/jinja/budget.h"
#include "data/jinja/error.h"
#include "data/jinja/runtime.h"

namespace zerod::jinja {
namespace {

constexpr size_t kItemWeight = 8;
constexpr size_t kAllocationSteps = 4;

}  // namespace

// Containers share their items, so a few steps could make one that takes for ever to compare or to
// write, or all the stack to destroy. Its weight and its depth are limited when it is made.
struct Value::Content {
  std::string text;
  std::vector<Value> keys;
  std::vector<Value> items;
  size_t weight = 0;
  int depth = 0;
};

Value Value::Undefined(const char* name) {
  Value value;
  value.name_ = name;
  return value;
}

Value Value::Bool(bool truth) {
  Value value(Kind::kBool);
  value.integer_ = truth ? 1 : 0;
  return value;
}

Value Value::Int(int64_t number) {
  Value value(Kind::kInt);
  value.integer_ = number;
  return value;
}

Value Value::Float(double number) {
  Value value(Kind::kFloat);
  value.float_ = number;
  return value;
}

Value Value::String(std::string text, Kind kind) {
  CheckSize(text.size());
  Charge(kAllocationSteps);
  ChargeForBytes(text.size());
  auto content = std::make_shared<Content>();
  content->weight = text.size();
  content->text = std::move(text);
  Value value(kind);
  value.content_ = std::move(content);
  return value;
}

Value Value::List(std::vector<Value> items, Kind kind) {
  return Container(kind, {}, std::move(items));
}

Value Value::Dict(std::vector<Value> keys, std::vector<Value> items) {
  return Container(Kind::kDict, std::move(keys), std::move(items));
}

Value Value::Container(Kind kind, std::vector<Value> keys, std::vector<Value> items) {
  auto content = std::make_shared<Content>();
  for (const std::vector<Value>* parts : {&keys, &items}) {
    for (const Value& part : *parts) {
      content->weight += kItemWeight + part.weight();
      if (part.content_) content->depth = std::max(content->depth, part.content_->depth + 1);
    }
  }
  CheckSize(content->weight);
  Charge(kAllocationSteps + keys.size() + items.size());
  if (content->depth > kMaxNesting) Fail("a value is nested more than ", kMaxNesting, " deep");
  content->keys = std::move(keys);
  content->items = std::move(items);
  Value value(kind);
  value.content_ = std::move(content);
  return value;
}

Value Value::Of(Object& object) {
  Value value(Kind::kObject);
  value.object_ = &object;
  return value;
}

Value Value::Tagged(int tag) const {
  Value value = *this;
  value.tag_ = tag;
  return value;
}

bool Value::IsTrue() const {
  if (is_absent()) return false;
  if (is_number()) return number() != 0;
  return is(Kind::kGenerator) || is(Kind::kObject) || weight() > 0;
}

int64_t Value::integer() const {
  if (!is_integral()) FailAsNot("a whole number");
  return integer_;
}

double Value::number() const {
  if (!is_number()) FailAsNot("a number");
  return is(Kind::kFloat) ? float_ : static_cast<double>(integer_);
}

const std::string& Value::string() const {
  if (!is_string()) FailAsNot("a string");
  return content_->text;
}

const std::vector<Value>& Value::items() const {
  if (content_ == nullptr || is_string()) FailAsNot("a list");
  return content_->items;
}

const std::vector<Value>& Value::keys() const {
  if (!is(Kind::kDict)) FailAsNot("a dict");
  return content_->keys;
}

Object& Value::object() const {
  if (!is(Kind::kObject)) FailAsNot("a function or a namespace");
  return *object_;
}

const Value* Value::Find(const Value& key) const {
  if (!is(Kind::kDict)) return nullptr;
  const auto found = std::find(keys().begin(), keys().end(), key);
  return found == keys().end() ? nullptr : &items()[found - keys().begin()];
}

const Value* Value::Find(std::string_view key) const {
  if (!is(Kind::kDict)) return nullptr;
  const auto found = std::ranges::find_if(keys(), [&](const Value& other) {
    return other.is_string() && SameText(other.string(), key);
  });
  return found == keys().end() ? nullptr : &items()[found - keys().begin()];
}

size_t Value::weight() const { return content_ ? content_->weight : 0; }

std::string Value::Describe() const {
  if (is(Kind::kUndefined)) {
    return name_ == nullptr ? "an undefined value" : absl::StrCat("the undefined '", name_, "'");
  }
  if (is(Kind::kObject)) return std::string(object_->Describe());
  static constexpr const char* kNames[] = {"",        "none",        "a boolean", "a number",
                                           "a float", "a string",    "a string",  "a list",
                                           "a tuple", "a generator", "a dict"};
  return kNames[static_cast<int>(kind_)];
}

void Value::FailAsNot(std::string_view wanted) const {
  Fail("expected ", wanted, ", but got ", Describe());
}

bool operator==(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) return SameText(left.string(), right.string());
  Charge(1);
  if (left.is_integral() && right.is_integral()) return left.integer_ == right.integer_;
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.kind_ != right.kind_) return false;
  if (left.is(Value::Kind::kObject)) return left.object_ == right.object_;
  if (left.content_ == right.content_) return true;
  if (left.is_list()) return left.items() == right.items();
  if (!left.is(Value::Kind::kDict) || left.keys().size() != right.keys().size()) return false;
  for (size_t i = 0; i < left.keys().size(); ++i) {
    const Value& key = left.keys()[i];
    const Value* other = key == right.keys()[i] ? &right.items()[i] : right.Find(key);
    if (other == nullptr || *other != left.items()[i]) return false;
  }
  return true;
}

bool SameText(std::string_view left, std::string_view right) {
  Charge(1);
  if (left.size() != right.size()) return false;
  ChargeForBytes(left.size());
  return left == right;
}

bool Less(const Value& left, const Value& right) {
  Charge(1);
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) {
    ChargeForBytes(std::min(left.weight(), right.weight()));
    return left.string() < right.string();
  }
  if (!left.is_list() || left.kind() != right.kind()) {
    Fail("cannot order ", left.Describe(), " and ", right.Describe());
  }
  const std::vector<Value>& first = left.items();
  const std::vector<Value>& second = right.items();
  const auto [a, b] = std::mismatch(first.begin(), first.end(), second.begin(), second.end());
  return b != second.end() && (a == first.end() || Less(*a, *b));
}

void DictBuilder::Set(Value key, Value item) {
  if (const auto found = std::find(keys.begin(), keys.end(), key); found != keys.end()) {
    items[found - keys.begin()] = std::move(item);
    return;
  }
  keys.push_back(std::move(key));
  items.push_back(std::move(item));
}

Value DictBuilder::Finish() { return Value::Dict(std::move(keys), std::move(items)); }

}  // namespace zerod::jinja
