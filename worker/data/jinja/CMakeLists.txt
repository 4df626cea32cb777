zerod_library(zerod_jinja
  SOURCES evaluate_expression.cc evaluator.cc expression_parser.cc filters.cc format.cc globals.cc
    lexer.cc list_filters.cc methods.cc operators.cc parser.cc predicates.cc python_text.cc
    template.cc value.cc
  DEPS zerod_tokenizer)
