find_package(RocksDB CONFIG REQUIRED)

zerod_library(zerod_job_store HEADERS rpc
  SOURCES job_store.cc
  DEPS zerod_records_proto absl::status absl::statusor absl::strings RocksDB::rocksdb-shared)
