// The values of a template, which behave as Python's do.

#ifndef ZEROD_DATA_JINJA_VALUE_H_
#define ZEROD_DATA_JINJA_VALUE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerod::jinja {

class Object;

// Immutable, cheap to copy, and safe to share between threads unless it holds an Object. An
// accessor fails if the value is of another kind.
class Value {
 public:
  enum class Kind {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kMarkup,  // A string that `safe` or `escape` has made.
    kList,
    kTuple,
    kGenerator,  // What `map` and `select` give. It has no length, and is true even if empty.
    kDict,
    kObject,
  };

  Value() = default;
  // `name` is for messages, and must outlive the value.
  static Value Undefined(const char* name);
  static Value None() { return Value(Kind::kNone); }
  static Value Bool(bool truth);
  static Value Int(int64_t number);
  static Value Float(double number);
  static Value String(std::string text, Kind kind = Kind::kString);
  static Value Text(std::string_view text) { return String(std::string(text)); }
  static Value List(std::vector<Value> items, Kind kind = Kind::kList);
  // The keys are distinct.
  static Value Dict(std::vector<Value> keys, std::vector<Value> items);
  static Value Of(Object& object);

  // The same value, with a number by which a rendering tells what each loop wrote for it.
  Value Tagged(int tag) const;
  std::optional<int> tag() const { return tag_ < 0 ? std::nullopt : std::optional(tag_); }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_absent() const { return kind_ <= Kind::kNone; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInt); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_list() const { return is(Kind::kList) || is(Kind::kTuple); }

  bool IsTrue() const;
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const std::vector<Value>& items() const;  // Of a list, tuple or generator; or a dict's values.
  const std::vector<Value>& keys() const;
  Object& object() const;

  // These take any value, and give null if it is no dict or lacks the key.
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;

  // Roughly the bytes that it takes to write the value out.
  size_t weight() const;
  // Such as "a list" or "the undefined 'x'".
  std::string Describe() const;

  friend bool operator==(const Value& left, const Value& right);

 private:
  struct Content;

  explicit Value(Kind kind) : kind_(kind) {}
  static Value Container(Kind kind, std::vector<Value> keys, std::vector<Value> items);
  [[noreturn]] void FailAsNot(std::string_view wanted) const;

  Kind kind_ = Kind::kUndefined;
  int tag_ = -1;
  union {
    const char* name_ = nullptr;
    int64_t integer_;
    double float_;
    Object* object_;
  };
  std::shared_ptr<const Content> content_;
};

// `==`, charged for.
bool SameText(std::string_view left, std::string_view right);
// Python's `<`.
bool Less(const Value& left, const Value& right);

// The entries of a dict that is being made. A key that comes again keeps its place.
struct DictBuilder {
  void Set(Value key, Value item);
  Value Finish();

  std::vector<Value> keys;
  std::vector<Value> items;
};

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_VALUE_H_
