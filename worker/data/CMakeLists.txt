add_subdirectory(tokenizer)
add_subdirectory(jinja)
add_subdirectory(chat)

find_package(ZLIB REQUIRED)
find_package(zstd CONFIG REQUIRED)
# Arrow's CMake package would look for every cloud client that Arrow was built with.
find_library(ARROW_LIBRARY arrow REQUIRED)
find_library(PARQUET_LIBRARY parquet REQUIRED)

# All that a rank needs.
zerod_library(zerod_token_cache
  SOURCES token_cache.cc
  DEPS zerod_files)

zerod_library(zerod_data
  SOURCES data_files.cc data_sources.cc prepare_data.cc preview.cc read_rows.cc warnings.cc
    readers/byte_stream.cc readers/csv_records.cc readers/json_records.cc
    readers/parquet_records.cc readers/text_reader.cc rows/chat_rows.cc rows/examples.cc
    rows/id_rows.cc rows/row_json.cc rows/row_packer.cc rows/row_shapes.cc
  DEPS zerod_chat zerod_process zerod_token_cache zerod_tokenizer ZLIB::ZLIB zstd::libzstd_shared)

zerod_program(zerod-parquet
  SOURCES readers/parquet_main.cc
  DEPS zerod_version ${PARQUET_LIBRARY} ${ARROW_LIBRARY} absl::status absl::strings)
