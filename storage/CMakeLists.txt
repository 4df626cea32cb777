# Files and safetensors, apart from the job store so that their users do not link RocksDB.

find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

zerod_library(zerod_files
  SOURCES file_system.cc files.cc hasher.cc safetensors.cc
  DEPS absl::function_ref absl::status absl::statusor absl::strings absl::str_format
    absl::random_random nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
target_include_directories(zerod_files SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

add_subdirectory(checkpoint)
