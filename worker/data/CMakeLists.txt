find_package(utf8proc CONFIG REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

zerod_library(zerod_data
  SOURCES added_tokens.cc bpe.cc json_rows.cc pattern.cc prepare_data.cc text_reader.cc
    token_cache.cc tokenizer.cc tokenizer_json.cc unicode.cc
  DEPS zerod_files absl::flat_hash_map absl::function_ref utf8proc::utf8proc ${PCRE2_LIBRARY})
