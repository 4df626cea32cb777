find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

zerod_library(zerod_files
  SOURCES file_lock.cc file_system.cc files.cc hasher.cc safetensors.cc
  DEPS absl::function_ref absl::status absl::statusor absl::strings absl::str_format
    absl::random_random nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
target_include_directories(zerod_files SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

zerod_library(zerod_checkpoint
  SOURCES checkpoint/checkpoint.cc checkpoint/checkpoint_root.cc checkpoint/layout.cc
    checkpoint/manifest.cc checkpoint/manifest_json.cc checkpoint/save.cc
  DEPS zerod_core zerod_files absl::synchronization)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

find_package(RocksDB CONFIG REQUIRED)
zerod_library(zerod_job_store HEADERS rpc
  SOURCES job_store/job_store.cc job_store/locking_env.cc
  DEPS zerod_files zerod_records_proto absl::status absl::statusor absl::strings RocksDB::rocksdb-shared)
