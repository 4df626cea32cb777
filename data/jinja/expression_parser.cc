#include "data/jinja/expression_parser.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "data/jinja/error.h"

namespace zerod::jinja {
namespace {

// A long chain such as a + b + c is parsed in a loop, but is as deep as a nest of brackets.
void Add(Expression& whole, Expression part) {
  whole.height = std::max(whole.height, part.height + 1);
  if (whole.height > kMaxNesting) FailAt(whole.line, "nested more than ", kMaxNesting, " deep");
  whole.parts.push_back(std::move(part));
}

}  // namespace

const Token& TokenStream::Peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& TokenStream::Next() {
  const Token& token = Peek();
  ++position_;
  return token;
}

bool TokenStream::At(std::string_view word, size_t ahead) const {
  const Token& token = Peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
         token.text == word;
}

bool TokenStream::Accept(std::string_view word) {
  if (!At(word)) return false;
  ++position_;
  return true;
}

void TokenStream::Expect(std::string_view word) {
  if (!Accept(word)) FailExpecting(absl::StrCat("'", word, "'"));
}

const Token& TokenStream::Expect(Token::Kind kind, std::string_view description) {
  if (Peek().kind != kind) FailExpecting(description);
  return Next();
}

void TokenStream::FailExpecting(std::string_view description) const {
  FailAt(Peek().line, "expected ", description, ", but got '", Peek().text, "'");
}

Expression ExpressionParser::Start(Expression::Kind kind, std::string name) const {
  return {.kind = kind, .line = tokens_.Peek().line, .name = std::move(name)};
}

Expression ExpressionParser::Wrap(Expression::Kind kind, Expression first, std::string name) const {
  Expression whole = Start(kind, std::move(name));
  Add(whole, std::move(first));
  return whole;
}

Expression ExpressionParser::Constant(Value value) const {
  return {.line = tokens_.Peek().line, .constant = std::move(value)};
}

Expression ExpressionParser::ParseTuple(Level level) {
  Expression first = (this->*level)();
  if (!tokens_.At(",")) return first;
  Expression tuple = Wrap(Expression::Kind::kTuple, std::move(first));
  while (tokens_.Accept(",") && !tokens_.At(")") && tokens_.Peek().kind != Token::Kind::kEndTag &&
         tokens_.Peek().kind != Token::Kind::kEndPrint) {
    Add(tuple, (this->*level)());
  }
  return tuple;
}

Expression ExpressionParser::ParseChoice() {
  const Nested nested(tokens_.depth(), kMaxNesting, tokens_.Peek().line);
  Expression value = ParseOr();
  while (tokens_.Accept("if")) {
    value = Wrap(Expression::Kind::kChoice, std::move(value));
    Add(value, ParseOr());
    Add(value, tokens_.Accept("else") ? ParseChoice() : Constant({}));
  }
  return value;
}

Expression ExpressionParser::ParseChain(Expression::Kind kind,
                                        std::initializer_list<std::string_view> symbols,
                                        Level level) {
  Expression value = (this->*level)();
  while (std::ranges::any_of(symbols, [&](auto symbol) { return tokens_.At(symbol); })) {
    value = Wrap(kind, std::move(value), tokens_.Next().text);
    Add(value, (this->*level)());
  }
  return value;
}

Expression ExpressionParser::ParseOr() {
  return ParseChain(Expression::Kind::kOr, {"or"}, &ExpressionParser::ParseAnd);
}

Expression ExpressionParser::ParseAnd() {
  return ParseChain(Expression::Kind::kAnd, {"and"}, &ExpressionParser::ParseNot);
}

Expression ExpressionParser::ParseNot() {
  if (!tokens_.Accept("not")) return ParseComparison();
  const Nested nested(tokens_.depth(), kMaxNesting, tokens_.Peek().line);
  return Wrap(Expression::Kind::kNot, ParseNot());
}

Expression ExpressionParser::ParseComparison() {
  Expression chain = Start(Expression::Kind::kCompare);
  Expression operand = ParseSum();
  while (true) {
    const bool negated = tokens_.At("not") && tokens_.At("in", 1);
    const auto symbols = {"==", "!=", "<", "<=", ">", ">=", "in"};
    if (!negated && std::ranges::none_of(symbols, [&](auto word) { return tokens_.At(word); }))
      break;
    if (negated) tokens_.Next();
    chain.names.push_back(absl::StrCat(negated ? "not " : "", tokens_.Next().text));
    Add(chain, std::exchange(operand, ParseSum()));
  }
  if (chain.names.empty()) return operand;
  Add(chain, std::move(operand));
  return chain;
}

Expression ExpressionParser::ParseSum() {
  return ParseChain(Expression::Kind::kCalculate, {"+", "-"},
                    &ExpressionParser::ParseConcatenation);
}

Expression ExpressionParser::ParseConcatenation() {
  return ParseChain(Expression::Kind::kCalculate, {"~"}, &ExpressionParser::ParseProduct);
}

Expression ExpressionParser::ParseProduct() {
  return ParseChain(Expression::Kind::kCalculate, {"*", "/", "//", "%"},
                    &ExpressionParser::ParsePower);
}

Expression ExpressionParser::ParsePower() {
  return ParseChain(Expression::Kind::kCalculate, {"**"}, &ExpressionParser::ParseFiltered);
}

Expression ExpressionParser::ParseFiltered() {
  Expression value = ParseSigned();
  while (tokens_.At("|") || tokens_.At("is")) {
    value =
        tokens_.Next().text == "|" ? ParseFilter(std::move(value)) : ParseTest(std::move(value));
  }
  return value;
}

Expression ExpressionParser::ParseFilter(Expression input) {
  Expression filter = Wrap(Expression::Kind::kFilter, std::move(input),
                           tokens_.Expect(Token::Kind::kName, "a filter").text);
  if (tokens_.Accept("(")) ParseArguments(filter);
  return filter;
}

Expression ExpressionParser::ParseTest(Expression input) {
  const bool negated = tokens_.Accept("not");
  Expression test = Wrap(Expression::Kind::kTest, std::move(input),
                         tokens_.Expect(Token::Kind::kName, "a test").text);
  const Token::Kind next = tokens_.Peek().kind;
  const bool at_value = (next >= Token::Kind::kName && next <= Token::Kind::kFloat) ||
                        tokens_.At("[") || tokens_.At("{");
  if (tokens_.Accept("(")) {
    ParseArguments(test);
  } else if (at_value && !tokens_.At("else") && !tokens_.At("or") && !tokens_.At("and")) {
    Add(test, ParsePostfix());
  }
  if (negated) return Wrap(Expression::Kind::kNot, std::move(test));
  return test;
}

Expression ExpressionParser::ParseSigned() {
  if (!tokens_.At("-") && !tokens_.At("+")) return ParsePostfix();
  const Nested nested(tokens_.depth(), kMaxNesting, tokens_.Peek().line);
  const std::string& sign = tokens_.Next().text;
  return Wrap(Expression::Kind::kSign, ParseSigned(), sign);
}

Expression ExpressionParser::ParsePostfix() {
  Expression value = ParsePrimary();
  while (true) {
    if (tokens_.Accept("[")) {
      value = ParseSubscript(std::move(value));
    } else if (tokens_.Accept("(")) {
      value = Wrap(Expression::Kind::kCall, std::move(value));
      ParseArguments(value);
    } else if (!tokens_.Accept(".")) {
      return value;
    } else if (tokens_.Peek().kind == Token::Kind::kInt) {
      value = Wrap(Expression::Kind::kItem, std::move(value));
      Add(value, ParsePrimary());
    } else {
      value = Wrap(Expression::Kind::kAttribute, std::move(value),
                   tokens_.Expect(Token::Kind::kName, "an attribute").text);
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression owner) {
  const auto bound = [&] {
    return tokens_.At(":") || tokens_.At("]") ? Constant(Value::None()) : ParseChoice();
  };
  Expression subscript = Wrap(Expression::Kind::kItem, std::move(owner));
  Add(subscript, bound());
  if (tokens_.Accept(":")) {
    subscript.kind = Expression::Kind::kSlice;
    Add(subscript, bound());
    Add(subscript, tokens_.Accept(":") ? bound() : Constant(Value::None()));
  }
  tokens_.Expect("]");
  return subscript;
}

void ExpressionParser::ParseArguments(Expression& call) {
  while (!tokens_.Accept(")")) {
    if (tokens_.At("**")) FailAt(tokens_.Peek().line, "arguments with ** are not supported");
    if (tokens_.At("=", 1) || !call.names.empty()) {
      call.names.push_back(tokens_.Expect(Token::Kind::kName, "an argument's name").text);
      tokens_.Expect("=");
    }
    const bool spreads = call.names.empty() && tokens_.Accept("*");
    Add(call, spreads ? Wrap(Expression::Kind::kSpread, ParseChoice()) : ParseChoice());
    if (!tokens_.At(")")) tokens_.Expect(",");
  }
}

Expression ExpressionParser::ParseBrackets(Expression::Kind kind, std::string_view closer) {
  Expression all = Start(kind);
  while (!tokens_.Accept(closer)) {
    Add(all, ParseChoice());
    if (kind == Expression::Kind::kDict) {
      tokens_.Expect(":");
      Add(all, ParseChoice());
    }
    if (!tokens_.At(closer)) tokens_.Expect(",");
  }
  return all;
}

Expression ExpressionParser::ParsePrimary() {
  if (tokens_.Accept("[")) return ParseBrackets(Expression::Kind::kList, "]");
  if (tokens_.Accept("{")) return ParseBrackets(Expression::Kind::kDict, "}");
  if (tokens_.Accept("(")) {
    Expression inner = tokens_.At(")") ? Start(Expression::Kind::kTuple) : ParseTuple();
    tokens_.Expect(")");
    return inner;
  }
  if (tokens_.Accept("true") || tokens_.Accept("True")) return Constant(Value::Bool(true));
  if (tokens_.Accept("false") || tokens_.Accept("False")) return Constant(Value::Bool(false));
  if (tokens_.Accept("none") || tokens_.Accept("None")) return Constant(Value::None());
  const Token& token = tokens_.Peek();
  if (token.kind == Token::Kind::kString) {
    std::string text;
    while (tokens_.Peek().kind == Token::Kind::kString) text += tokens_.Next().text;
    return Constant(Value::String(std::move(text)));
  }
  Expression value = Constant({});
  if (int64_t whole = 0; token.kind == Token::Kind::kInt && absl::SimpleAtoi(token.text, &whole)) {
    value.constant = Value::Int(whole);
  } else if (double real = 0;
             token.kind == Token::Kind::kFloat && absl::SimpleAtod(token.text, &real)) {
    value.constant = Value::Float(real);
  } else if (token.kind == Token::Kind::kName) {
    value = Start(Expression::Kind::kVariable, token.text);
  } else {
    tokens_.FailExpecting("a value");
  }
  tokens_.Next();
  return value;
}

}  // namespace zerod::jinja
