include(tokenizer.cmake)

zerod_library(zerod_data
  SOURCES json_rows.cc prepare_data.cc text_reader.cc token_cache.cc
  DEPS zerod_files zerod_tokenizer)
