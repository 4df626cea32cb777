#include "data/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "data/jinja/error.h"
#include "data/jinja/expression_parser.h"
#include "data/jinja/lexer.h"

namespace zerod::jinja {
namespace {

bool IsVariable(const Expression& target) { return target.kind == Expression::Kind::kVariable; }

bool CanBeAssigned(const Expression& target) {
  if (target.kind == Expression::Kind::kTuple) {
    return std::ranges::all_of(target.parts, CanBeAssigned);
  }
  return IsVariable(target.kind == Expression::Kind::kAttribute ? target.parts[0] : target);
}

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(Tokenize(source)), expressions_(tokens_) {}

  // Stops at the name of one of the tags `ends`, or at the template's end if there are none.
  Block ParseBlock(std::initializer_list<std::string_view> ends, int opening_line) {
    const Nested nested(tokens_.depth(), kMaxNesting, opening_line);
    Block block;
    while (true) {
      const Token& token = tokens_.Next();
      if (token.kind == Token::Kind::kEnd) {
        if (ends.size() > 0) FailAt(opening_line, "this tag has no '", *ends.begin(), "'");
        return block;
      }
      Statement statement{.line = token.line};
      if (token.kind == Token::Kind::kText) {
        statement.expressions.push_back({.line = token.line, .constant = Value::Text(token.text)});
      } else if (token.kind == Token::Kind::kBeginPrint) {
        statement.expressions.push_back(expressions_.ParseTuple());
        tokens_.Expect(Token::Kind::kEndPrint, "'}}'");
      } else if (std::ranges::any_of(ends, [&](auto end) { return tokens_.At(end); })) {
        return block;
      } else {
        ParseTag(statement);
        ExpectTagEnd();
      }
      block.push_back(std::move(statement));
    }
  }

 private:
  void ExpectTagEnd() { tokens_.Expect(Token::Kind::kEndTag, "'%}'"); }

  // From the end of a tag to the name of the next one of `ends`, which it returns.
  std::string_view AddBlock(Statement& statement, std::initializer_list<std::string_view> ends) {
    tokens_.Accept(":");
    ExpectTagEnd();
    statement.blocks.push_back(ParseBlock(ends, statement.line));
    return tokens_.Next().text;
  }

  // For a block whose text is a value: no `break` can leave it.
  void AddClosedBlock(Statement& statement, std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    AddBlock(statement, {end});
    in_loop_ = in_loop;
  }

  void ParseTag(Statement& statement) {
    const std::string& name = tokens_.Expect(Token::Kind::kName, "a tag's name").text;
    if (name == "if") {
      ParseIf(statement);
    } else if (name == "for") {
      ParseFor(statement);
    } else if (name == "set") {
      ParseSet(statement);
    } else if (name == "macro") {
      ParseMacro(statement);
    } else if (name == "filter") {
      ParseFilters(statement, expressions_.ParseFilter(Captured(statement)), "endfilter");
    } else if (name == "generation") {
      statement.kind = Statement::Kind::kGeneration;
      AddClosedBlock(statement, "endgeneration");
    } else if (name == "break" || name == "continue") {
      if (!in_loop_) FailAt(statement.line, "'", name, "' is not directly in a loop");
      statement.kind = name == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue;
    } else if (name.starts_with("end") || name == "else" || name == "elif") {
      FailAt(statement.line, "'", name, "' is out of place");
    } else {
      FailAt(statement.line, "the tag '", name, "' is not supported");
    }
  }

  void ParseIf(Statement& statement) {
    statement.kind = Statement::Kind::kIf;
    std::string_view next;
    do {
      statement.expressions.push_back(expressions_.ParseTuple(&ExpressionParser::ParseOr));
      next = AddBlock(statement, {"endif", "elif", "else"});
    } while (next == "elif");
    if (next == "else") AddBlock(statement, {"endif"});
  }

  void ParseTarget(Statement& statement) {
    statement.target = expressions_.ParseTuple(&ExpressionParser::ParsePostfix);
    if (!CanBeAssigned(statement.target)) FailAt(statement.line, "this cannot be assigned to");
  }

  void ParseFor(Statement& statement) {
    statement.kind = Statement::Kind::kFor;
    ParseTarget(statement);
    tokens_.Expect("in");
    statement.expressions.push_back(expressions_.ParseTuple(&ExpressionParser::ParseOr));
    if (tokens_.Accept("if")) statement.expressions.push_back(expressions_.ParseChoice());
    if (tokens_.At("recursive")) FailAt(statement.line, "a recursive loop is not supported");
    const bool in_loop = std::exchange(in_loop_, true);
    const std::string_view next = AddBlock(statement, {"endfor", "else"});
    in_loop_ = in_loop;
    if (next == "else") AddBlock(statement, {"endfor"});
  }

  void ParseSet(Statement& statement) {
    statement.kind = Statement::Kind::kSet;
    ParseTarget(statement);
    if (tokens_.Accept("=")) {
      statement.expressions.push_back(expressions_.ParseTuple());
    } else {
      ParseFilters(statement, Captured(statement), "endset");
    }
  }

  static Expression Captured(const Statement& statement) {
    return {.kind = Expression::Kind::kCaptured, .line = statement.line};
  }

  void ParseFilters(Statement& statement, Expression value, std::string_view end) {
    while (tokens_.Accept("|")) value = expressions_.ParseFilter(std::move(value));
    statement.expressions.push_back(std::move(value));
    AddClosedBlock(statement, end);
  }

  void ParseMacro(Statement& statement) {
    statement.kind = Statement::Kind::kMacro;
    statement.target.name = tokens_.Expect(Token::Kind::kName, "the macro's name").text;
    tokens_.Expect("(");
    while (!tokens_.Accept(")")) {
      statement.target.names.push_back(tokens_.Expect(Token::Kind::kName, "a parameter").text);
      statement.expressions.push_back(tokens_.Accept("=") ? expressions_.ParseChoice()
                                                          : Expression{.line = statement.line});
      if (!tokens_.At(")")) tokens_.Expect(",");
    }
    AddClosedBlock(statement, "endmacro");
  }

  TokenStream tokens_;
  ExpressionParser expressions_;
  bool in_loop_ = false;
};

}  // namespace

Block Parse(std::string_view source) { return Parser(source).ParseBlock({}, 1); }

}  // namespace zerod::jinja
