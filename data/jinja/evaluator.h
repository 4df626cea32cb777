// Runs a parsed template.

#ifndef ZEROD_DATA_JINJA_EVALUATOR_H_
#define ZEROD_DATA_JINJA_EVALUATOR_H_

#include <memory>
#include <string>
#include <string_view>

#include "data/jinja/runtime.h"
#include "data/jinja/syntax.h"
#include "data/jinja/template.h"
#include "data/jinja/value.h"

namespace zerod::jinja {

// One rendering. Statements are run in evaluator.cc, and expressions in evaluate_expression.cc.
class Evaluator {
 public:
  Rendering Run(const Block& body, const Variables& variables) &&;

 private:
  // The template, a macro's call and each iteration of a loop have one. An `if` has none.
  struct Scope {
    void Set(std::string_view name, Value value);

    std::shared_ptr<Scope> outer;
    Variables variables;
  };
  using ScopePointer = std::shared_ptr<Scope>;
  enum class Flow { kNext, kBreak, kContinue };

  static ScopePointer Inside(ScopePointer outer);

  Flow Execute(const Block& block, const ScopePointer& scope, std::string& out);
  Flow ExecuteStatement(const Statement& statement, const ScopePointer& scope, std::string& out);
  Flow ExecuteFor(const Statement& statement, const ScopePointer& scope, std::string& out);
  void ExecuteGeneration(const Statement& statement, const ScopePointer& scope, std::string& out);
  void DefineMacro(const Statement& macro, const ScopePointer& scope);
  Value CallMacro(const Statement& macro, ScopePointer outer, const Arguments& arguments);
  // Of a print or a set.
  Value ValueOf(const Statement& statement, const ScopePointer& scope);
  void Assign(const Expression& target, Value value, Scope& scope);

  Value Evaluate(const Expression& expression, const Scope& scope);
  Value EvaluateKind(const Expression& expression, const Scope& scope);
  Value EvaluateVariable(const std::string& name, const Scope& scope);
  Value EvaluateContainer(const Expression& expression, const Scope& scope);
  Value EvaluateComparison(const Expression& expression, const Scope& scope);
  Value EvaluateCall(const Expression& expression, const Scope& scope);
  Arguments EvaluateArguments(const Expression& expression, const Scope& scope);

  Runtime runtime_;
  Rendering rendering_;
  Value captured_;  // The text of the block whose filters are about to be applied.
  int depth_ = 0;
  int call_depth_ = 0;
};

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_EVALUATOR_H_
