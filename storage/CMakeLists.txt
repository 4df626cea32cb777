find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

zerod_library(zerod_files
  SOURCES file_lock.cc file_system.cc files.cc hasher.cc objects/cache.cc objects/object_store.cc
    safetensors.cc
  DEPS zerod_core absl::time absl::function_ref absl::status absl::statusor absl::strings absl::str_format
    absl::random_random nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
target_include_directories(zerod_files SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

zerod_library(zerod_checkpoint
  SOURCES checkpoint/checkpoint.cc checkpoint/checkpoint_root.cc checkpoint/layout.cc
    checkpoint/manifest.cc checkpoint/manifest_json.cc checkpoint/save.cc checkpoint/shard.cc
  DEPS zerod_core zerod_files absl::synchronization)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

find_package(AWSSDK CONFIG REQUIRED COMPONENTS s3)
zerod_library(zerod_s3 SOURCES objects/s3.cc objects/s3_client.cc DEPS zerod_files)
target_link_libraries(zerod_s3 PRIVATE absl::synchronization aws-cpp-sdk-core aws-cpp-sdk-s3)

find_package(RocksDB CONFIG REQUIRED)
zerod_library(zerod_job_store HEADERS rpc
  SOURCES job_store/job_store.cc job_store/job_store_reads.cc job_store/locking_env.cc
  DEPS zerod_files zerod_records_proto absl::status absl::statusor absl::strings RocksDB::rocksdb-shared)
