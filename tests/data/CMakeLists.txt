zerod_test(data_test
  SOURCES chat_rows_test.cc prepare_data_test.cc readers_test.cc rows_test.cc splits_test.cc
  DEPS zerod_data zerod_model_fixture)
add_dependencies(data_test zerod-parquet)

zerod_test(text_test
  SOURCES chat/chat_test.cc jinja/jinja_test.cc tokenizer/sentencepiece_test.cc
    tokenizer/tokenizer_test.cc
  DEPS zerod_chat)
