// What lives for one rendering: its objects, and its budget.

#ifndef ZEROD_DATA_JINJA_RUNTIME_H_
#define ZEROD_DATA_JINJA_RUNTIME_H_

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "data/jinja/budget.h"
#include "data/jinja/error.h"
#include "data/jinja/value.h"

namespace zerod::jinja {

struct Arguments {
  // The values of the parameters `names`, undefined where none is given. Any other is an error.
  // It charges for going through them once.
  template <typename... Names>
  std::array<Value, sizeof...(Names)> Bind(Names... names) const {
    const std::array<std::string_view, sizeof...(Names)> parameters{names...};
    std::array<Value, sizeof...(Names)> values;
    if (positional.size() > parameters.size()) Fail("too many arguments");
    for (size_t i = 0; i < positional.size(); ++i) values.at(i) = positional[i];
    for (const auto& [name, value] : named) {
      const auto found = std::ranges::find(parameters, name);
      if (found == parameters.end()) Fail("the argument '", name, "' is not supported");
      values.at(found - parameters.begin()) = value;
    }
    Charge(named.size());
    for (const Value& value : values) ChargeForBytes(value.weight());
    return values;
  }

  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;
};

// A namespace, a loop or a function.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view Describe() const = 0;
  virtual Value Get(std::string_view /*name*/) { return {}; }
  virtual void Set(std::string_view /*name*/, const Value& /*value*/) {
    Fail("only a namespace's attributes can be set, and this is ", Describe());
  }
  virtual bool IsCallable() const { return false; }
  virtual Value Call(const Arguments& /*arguments*/) { Fail(Describe(), " cannot be called"); }
};

class Function : public Object {
 public:
  explicit Function(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}

  std::string_view Describe() const override { return "a function"; }
  bool IsCallable() const override { return true; }
  Value Call(const Arguments& arguments) override { return body_(arguments); }

 private:
  std::function<Value(const Arguments&)> body_;
};

class Runtime {
 public:
  // `map` calls the filter that its arguments name, which may be `map`.
  int& filter_depth() { return filter_depth_; }

  // Objects may refer to each other, so all of them last until the rendering ends.
  template <typename T, typename... Parts>
  T& Make(Parts&&... parts) {
    Charge(8);
    objects_.push_back(std::make_unique<T>(std::forward<Parts>(parts)...));
    return static_cast<T&>(*objects_.back());
  }

 private:
  Budget budget_;
  int filter_depth_ = 0;
  std::vector<std::unique_ptr<Object>> objects_;
};

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_RUNTIME_H_
