find_package(utf8proc CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(zstd CONFIG REQUIRED)
# Arrow's CMake package would look for every cloud client that Arrow was built with.
find_library(ARROW_LIBRARY arrow REQUIRED)
find_library(PARQUET_LIBRARY parquet REQUIRED)

zerod_library(zerod_tokenizer
  SOURCES tokenizer/added_tokens.cc tokenizer/bpe.cc tokenizer/foreign_tokenizer.cc
    tokenizer/pattern.cc tokenizer/pipeline.cc tokenizer/tokenizer.cc
    tokenizer/tokenizer_config.cc tokenizer/tokenizer_json.cc
    tokenizer/unicode.cc
  DEPS zerod_model_folder absl::flat_hash_map absl::flat_hash_set absl::synchronization
    utf8proc::utf8proc)

zerod_library(zerod_jinja
  SOURCES jinja/evaluate_expression.cc jinja/evaluator.cc jinja/expression_parser.cc
    jinja/filters.cc jinja/format.cc jinja/globals.cc jinja/lexer.cc jinja/list_filters.cc
    jinja/methods.cc jinja/operators.cc jinja/parser.cc jinja/predicates.cc jinja/python_text.cc
    jinja/template.cc jinja/value.cc
  DEPS zerod_tokenizer)

zerod_library(zerod_chat
  SOURCES chat/answers.cc chat/chat_template.cc chat/loss_mask.cc chat/messages.cc
    chat/omissions.cc chat/template_files.cc
  DEPS zerod_jinja)

# All that a rank needs.
zerod_library(zerod_token_cache SOURCES token_cache.cc DEPS zerod_files)

zerod_library(zerod_data
  SOURCES data_files.cc data_sources.cc prepare_data.cc preview.cc read_rows.cc splits.cc warnings.cc
    readers/byte_stream.cc readers/csv_records.cc readers/json_records.cc readers/parquet_records.cc
    readers/text_reader.cc rows/chat_rows.cc rows/examples.cc rows/id_rows.cc rows/loss_flags.cc
    rows/row_json.cc rows/row_packer.cc rows/row_shapes.cc
  DEPS zerod_chat zerod_host zerod_token_cache ZLIB::ZLIB zstd::libzstd_shared)

zerod_program(zerod-parquet
  SOURCES readers/parquet_main.cc
  DEPS zerod_host ${PARQUET_LIBRARY} ${ARROW_LIBRARY})
