// From tokens to the tree of an expression.

#ifndef ZEROD_DATA_JINJA_EXPRESSION_PARSER_H_
#define ZEROD_DATA_JINJA_EXPRESSION_PARSER_H_

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/jinja/lexer.h"
#include "data/jinja/syntax.h"

namespace zerod::jinja {

class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const;
  const Token& Next();
  // `word` is a name or a symbol.
  bool At(std::string_view word, size_t ahead = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  const Token& Expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void FailExpecting(std::string_view description) const;

  int& depth() { return depth_; }

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

// Jinja's grammar. Its levels are declared from the loosest to the tightest.
class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  using Level = Expression (ExpressionParser::*)();
  // One of `level`, or a tuple of them without brackets.
  Expression ParseTuple(Level level = &ExpressionParser::ParseChoice);
  Expression ParseChoice();
  Expression ParseOr();
  // A name with its attributes, items and calls, or a constant or a bracket with those.
  Expression ParsePostfix();
  // The filter whose name is next.
  Expression ParseFilter(Expression input);

 private:
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseSum();
  Expression ParseConcatenation();
  Expression ParseProduct();
  Expression ParsePower();
  Expression ParseFiltered();
  Expression ParseSigned();
  Expression ParsePrimary();

  Expression ParseChain(Expression::Kind kind, std::initializer_list<std::string_view> symbols,
                        Level level);
  Expression ParseTest(Expression input);
  Expression ParseSubscript(Expression owner);
  Expression ParseBrackets(Expression::Kind kind, std::string_view closer);
  void ParseArguments(Expression& call);

  Expression Start(Expression::Kind kind, std::string name = "") const;
  Expression Wrap(Expression::Kind kind, Expression first, std::string name = "") const;
  Expression Constant(Value value) const;

  TokenStream& tokens_;
};

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_EXPRESSION_PARSER_H_
