find_package(utf8proc CONFIG REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

zerod_library(zerod_tokenizer
  SOURCES added_tokens.cc bpe.cc pattern.cc pipeline.cc tokenizer.cc tokenizer_config.cc
    tokenizer_json.cc unicode.cc
  DEPS zerod_files absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::str_format
    absl::synchronization nlohmann_json::nlohmann_json utf8proc::utf8proc ${PCRE2_LIBRARY})
