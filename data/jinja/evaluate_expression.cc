#include <utility>

#include "data/jinja/budget.h"
#include "data/jinja/builtins.h"
#include "data/jinja/evaluator.h"
#include "data/jinja/operators.h"

namespace zerod::jinja {

Value Evaluator::Evaluate(const Expression& expression, const Scope& scope) {
  try {
    const Nested nested(depth_, kMaxEvaluationDepth, expression.line);
    Charge(1);
    return EvaluateKind(expression, scope);
  } catch (Error& error) {
    if (error.line == 0) error.line = expression.line;
    throw;
  }
}

Value Evaluator::EvaluateKind(const Expression& expression, const Scope& scope) {
  const auto part = [&](size_t i) { return Evaluate(expression.parts[i], scope); };
  const Value subject = expression.kind >= Expression::Kind::kAttribute ? part(0) : Value();
  switch (expression.kind) {
    case Expression::Kind::kConstant:
      return expression.constant;
    case Expression::Kind::kCaptured:
      return std::exchange(captured_, {});
    case Expression::Kind::kVariable:
      return EvaluateVariable(expression.name, scope);
    case Expression::Kind::kList:
    case Expression::Kind::kTuple:
    case Expression::Kind::kDict:
      return EvaluateContainer(expression, scope);
    case Expression::Kind::kCall:
      return EvaluateCall(expression, scope);
    case Expression::Kind::kCompare:
      return EvaluateComparison(expression, scope);
    case Expression::Kind::kChoice:
      return part(part(1).IsTrue() ? 0 : 2);
    case Expression::Kind::kAttribute:
      return GetAttribute(runtime_, subject, expression.name);
    case Expression::Kind::kItem: {
      Value item = GetItem(runtime_, subject, part(1));
      const Value& key = expression.parts[1].constant;
      return item.is(Value::Kind::kUndefined) && key.is_string()
                 ? Value::Undefined(key.string().c_str())
                 : item;
    }
    case Expression::Kind::kSlice: {
      const Value bounds[] = {part(1), part(2), part(3)};
      return Slice(subject, bounds[0], bounds[1], bounds[2]);
    }
    case Expression::Kind::kFilter:
      return ApplyFilter(runtime_, expression.name, subject, EvaluateArguments(expression, scope));
    case Expression::Kind::kTest:
      return Value::Bool(ApplyTest(expression.name, subject, EvaluateArguments(expression, scope)));
    case Expression::Kind::kSpread:
      Charge(Length(subject));
      return Iterable(subject);
    case Expression::Kind::kNot:
      return Value::Bool(!subject.IsTrue());
    case Expression::Kind::kSign:
      if (!subject.is_number()) Fail(subject.Describe(), " can have no sign");
      return Calculate("*", subject, Value::Int(expression.name == "-" ? -1 : 1));
    case Expression::Kind::kCalculate:
      return Calculate(expression.name, subject, part(1));
    case Expression::Kind::kAnd:
    case Expression::Kind::kOr:
      break;
  }
  return subject.IsTrue() == (expression.kind == Expression::Kind::kOr) ? subject : part(1);
}

Value Evaluator::EvaluateVariable(const std::string& name, const Scope& scope) {
  for (const Scope* current = &scope; current != nullptr; current = current->outer.get()) {
    Charge(1 + current->variables.size() / 16);
    for (const auto& [known, value] : current->variables) {
      if (known == name) return value;
    }
  }
  Value global = FindGlobal(runtime_, name);
  return global.is(Value::Kind::kUndefined) ? Value::Undefined(name.c_str()) : global;
}

Value Evaluator::EvaluateContainer(const Expression& expression, const Scope& scope) {
  std::vector<Value> items;
  items.reserve(expression.parts.size());
  for (const Expression& part : expression.parts) items.push_back(Evaluate(part, scope));
  if (expression.kind != Expression::Kind::kDict) {
    return Value::List(std::move(items), expression.kind == Expression::Kind::kList
                                             ? Value::Kind::kList
                                             : Value::Kind::kTuple);
  }
  DictBuilder dict;
  for (size_t i = 0; i < items.size(); i += 2) {
    dict.Set(std::move(items[i]), std::move(items[i + 1]));
  }
  return dict.Finish();
}

Value Evaluator::EvaluateComparison(const Expression& expression, const Scope& scope) {
  Value left = Evaluate(expression.parts[0], scope);
  for (size_t i = 0; i < expression.names.size(); ++i) {
    Value right = Evaluate(expression.parts[i + 1], scope);
    if (!Compare(expression.names[i], left, right)) return Value::Bool(false);
    left = std::move(right);
  }
  return Value::Bool(true);
}

Value Evaluator::EvaluateCall(const Expression& expression, const Scope& scope) {
  const Expression& callee = expression.parts[0];
  if (callee.kind != Expression::Kind::kAttribute) {
    const Value function = Evaluate(callee, scope);
    return function.object().Call(EvaluateArguments(expression, scope));
  }
  const Value owner = Evaluate(callee.parts[0], scope);
  if (const Method method = FindMethod(owner, callee.name)) {
    return CallMethod(method, owner, EvaluateArguments(expression, scope));
  }
  const Value function = GetAttribute(runtime_, owner, callee.name);
  if (function.is(Value::Kind::kUndefined)) {
    Fail("the method '", callee.name, "' of ", owner.Describe(), " is not supported");
  }
  return function.object().Call(EvaluateArguments(expression, scope));
}

Arguments Evaluator::EvaluateArguments(const Expression& expression, const Scope& scope) {
  Arguments arguments;
  const size_t first_named = expression.parts.size() - expression.names.size();
  for (size_t i = 1; i < expression.parts.size(); ++i) {
    Value value = Evaluate(expression.parts[i], scope);
    if (expression.parts[i].kind == Expression::Kind::kSpread) {
      arguments.positional.insert(arguments.positional.end(), value.items().begin(),
                                  value.items().end());
    } else if (i < first_named) {
      arguments.positional.push_back(std::move(value));
    } else {
      arguments.named.emplace_back(expression.names[i - first_named], std::move(value));
    }
  }
  return arguments;
}

}  // namespace zerod::jinja
