include(tokenizer.cmake)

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
  SOURCES byte_stream.cc chat_rows.cc csv_records.cc data_files.cc data_sources.cc examples.cc
    id_rows.cc json_records.cc parquet_records.cc prepare_data.cc preview.cc read_rows.cc
    row_json.cc row_packer.cc row_shapes.cc text_reader.cc warnings.cc
  DEPS zerod_chat zerod_process zerod_token_cache zerod_tokenizer ZLIB::ZLIB zstd::libzstd_shared)

zerod_program(zerod-parquet
  SOURCES parquet_main.cc
  DEPS zerod_version ${PARQUET_LIBRARY} ${ARROW_LIBRARY} absl::status absl::strings)
