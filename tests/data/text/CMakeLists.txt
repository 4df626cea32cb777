zerod_test(text_test
  SOURCES sentencepiece_test.cc tokenizer_test.cc
  DEPS zerod_tokenizer)
