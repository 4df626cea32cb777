#include "data/jinja/evaluator.h"

#include <algorithm>
#include <utility>

#include "data/jinja/budget.h"
#include "data/jinja/format.h"
#include "data/jinja/operators.h"

namespace zerod::jinja {
namespace {

// The variable `loop`.
class Loop : public Object {
 public:
  Loop(Runtime& runtime, Value all) : runtime_(runtime), all_(std::move(all)) {}

  void Advance() { ++index_; }

  std::string_view Describe() const override { return "the loop"; }

  Value Get(std::string_view name) override {
    const std::vector<Value>& items = all_.items();
    const int64_t left = std::ssize(items) - index_ - 1;
    if (name == "index0") return Value::Int(index_);
    if (name == "index") return Value::Int(index_ + 1);
    if (name == "first") return Value::Bool(index_ == 0);
    if (name == "last") return Value::Bool(left == 0);
    if (name == "length") return Value::Int(std::ssize(items));
    if (name == "revindex0") return Value::Int(left);
    if (name == "revindex") return Value::Int(left + 1);
    if (name == "previtem" && index_ > 0) return items[index_ - 1];
    if (name == "nextitem" && left > 0) return items[index_ + 1];
    if (name == "depth" || name == "depth0") return Value::Int(name == "depth" ? 1 : 0);
    if (name != "cycle") return {};
    return Value::Of(runtime_.Make<Function>([this](const Arguments& arguments) {
      if (arguments.positional.empty()) Fail("loop.cycle() needs values");
      return arguments.positional[index_ % arguments.positional.size()];
    }));
  }

 private:
  Runtime& runtime_;
  Value all_;
  int64_t index_ = -1;
};

}  // namespace

void Evaluator::Scope::Set(std::string_view name, Value value) {
  Charge(1 + variables.size() / 16);
  const auto found = std::ranges::find(variables, name, &Variables::value_type::first);
  if (found != variables.end()) {
    found->second = std::move(value);
  } else {
    variables.emplace_back(name, std::move(value));
  }
}

Evaluator::ScopePointer Evaluator::Inside(ScopePointer outer) {
  auto scope = std::make_shared<Scope>();
  scope->outer = std::move(outer);
  scope->variables.reserve(4);
  return scope;
}

Rendering Evaluator::Run(const Block& body, const Variables& variables) && {
  const ScopePointer scope = Inside(nullptr);
  scope->variables = variables;
  Execute(body, scope, rendering_.text);
  return std::move(rendering_);
}

Evaluator::Flow Evaluator::Execute(const Block& block, const ScopePointer& scope,
                                   std::string& out) {
  for (const Statement& statement : block) {
    try {
      const Nested nested(depth_, kMaxEvaluationDepth, statement.line);
      Charge(1);
      const Flow flow = ExecuteStatement(statement, scope, out);
      if (flow != Flow::kNext) return flow;
    } catch (Error& error) {
      if (error.line == 0) error.line = statement.line;
      throw;
    }
  }
  return Flow::kNext;
}

Evaluator::Flow Evaluator::ExecuteStatement(const Statement& statement, const ScopePointer& scope,
                                            std::string& out) {
  switch (statement.kind) {
    case Statement::Kind::kPrint:
      AppendText(ValueOf(statement, scope), out);
      break;
    case Statement::Kind::kIf:
      for (size_t i = 0; i < statement.blocks.size(); ++i) {
        if (i == statement.expressions.size() ||
            Evaluate(statement.expressions[i], *scope).IsTrue()) {
          return Execute(statement.blocks[i], scope, out);
        }
      }
      break;
    case Statement::Kind::kFor:
      return ExecuteFor(statement, scope, out);
    case Statement::Kind::kSet:
      Assign(statement.target, ValueOf(statement, scope), *scope);
      break;
    case Statement::Kind::kMacro:
      DefineMacro(statement, scope);
      break;
    case Statement::Kind::kGeneration:
      ExecuteGeneration(statement, scope, out);
      break;
    case Statement::Kind::kBreak:
      return Flow::kBreak;
    case Statement::Kind::kContinue:
      return Flow::kContinue;
  }
  return Flow::kNext;
}

Value Evaluator::ValueOf(const Statement& statement, const ScopePointer& scope) {
  if (!statement.blocks.empty()) {
    std::string text;
    Execute(statement.blocks[0], Inside(scope), text);
    captured_ = Value::String(std::move(text));
  }
  return Evaluate(statement.expressions[0], *scope);
}

void Evaluator::Assign(const Expression& target, Value value, Scope& scope) {
  Charge(1);
  if (target.kind == Expression::Kind::kVariable) {
    scope.Set(target.name, std::move(value));
  } else if (target.kind == Expression::Kind::kAttribute) {
    Evaluate(target.parts[0], scope).object().Set(target.name, value);
  } else {
    const Value all = Iterable(value);
    if (all.items().size() != target.parts.size()) {
      Fail("cannot unpack ", all.items().size(), " values into ", target.parts.size(), " names");
    }
    for (size_t i = 0; i < target.parts.size(); ++i) Assign(target.parts[i], all.items()[i], scope);
  }
}

Evaluator::Flow Evaluator::ExecuteFor(const Statement& statement, const ScopePointer& scope,
                                      std::string& out) {
  Value all = Iterable(Evaluate(statement.expressions[0], *scope));
  if (statement.expressions.size() > 1) {
    const ScopePointer inner = Inside(scope);
    std::vector<Value> kept;
    for (const Value& item : all.items()) {
      Assign(statement.target, item, *inner);
      if (Evaluate(statement.expressions[1], *inner).IsTrue()) kept.push_back(item);
    }
    all = Value::List(std::move(kept));
  }

  Loop& loop = runtime_.Make<Loop>(runtime_, all);
  // In Jinja, `else` is run unless an iteration has reached the end of the body.
  bool finished_a_round = false;
  for (const Value& item : all.items()) {
    Charge(4);
    loop.Advance();
    const ScopePointer inner = Inside(scope);
    inner->Set("loop", Value::Of(loop));
    Assign(statement.target, item, *inner);
    const size_t begin = out.size();
    const Flow flow = Execute(statement.blocks[0], inner, out);
    if (item.tag().has_value() && &out == &rendering_.text && out.size() > begin) {
      rendering_.iterations.push_back({*item.tag(), {begin, out.size()}});
    }
    finished_a_round |= flow == Flow::kNext;
    if (flow == Flow::kBreak) break;
  }
  if (finished_a_round || statement.blocks.size() == 1) return Flow::kNext;
  return Execute(statement.blocks[1], Inside(scope), out);
}

void Evaluator::ExecuteGeneration(const Statement& statement, const ScopePointer& scope,
                                  std::string& out) {
  if (&out != &rendering_.text) {
    Fail("a 'generation' in a macro, a 'set' or a 'filter' has no known place in the text");
  }
  const size_t begin = out.size();
  const size_t earlier = rendering_.generations.size();
  Execute(statement.blocks[0], Inside(scope), out);
  rendering_.generations.resize(earlier);  // This one covers those inside it.
  rendering_.generations.push_back({begin, out.size()});
}

void Evaluator::DefineMacro(const Statement& macro, const ScopePointer& scope) {
  Function& function = runtime_.Make<Function>([this, &macro, scope](const Arguments& arguments) {
    return CallMacro(macro, scope, arguments);
  });
  scope->Set(macro.target.name, Value::Of(function));
}

Value Evaluator::CallMacro(const Statement& macro, ScopePointer outer, const Arguments& arguments) {
  const Nested nested(call_depth_, kMaxCallDepth, 0);
  const std::vector<std::string>& parameters = macro.target.names;
  if (arguments.positional.size() > parameters.size()) {
    Fail("too many arguments for '", macro.target.name, "'");
  }
  const ScopePointer scope = Inside(std::move(outer));
  Charge(4 + parameters.size() * (1 + arguments.named.size()));
  size_t named_used = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto named = std::ranges::find(arguments.named, std::string_view(parameters[i]),
                                         &Variables::value_type::first);
    Value value;
    if (i < arguments.positional.size()) {
      value = arguments.positional[i];
    } else if (named != arguments.named.end()) {
      value = named->second;
      ++named_used;
    } else {
      value = Evaluate(macro.expressions[i], *scope);
    }
    scope->variables.emplace_back(parameters[i], std::move(value));
  }
  if (named_used != arguments.named.size()) {
    Fail("a named argument of '", macro.target.name, "' is unknown, or is given twice");
  }
  std::string text;
  Execute(macro.blocks[0], scope, text);
  return Value::String(std::move(text));
}

}  // namespace zerod::jinja
