zerod_test(text_test
  SOURCES chat_test.cc jinja_test.cc sentencepiece_test.cc tokenizer_test.cc
  DEPS zerod_chat)
