# How a worker's processes reach the coordinator.

zerod_library(zerod_heartbeat HEADERS rpc
  SOURCES heartbeat.cc
  DEPS zerod_rpc zerod_worker_proto absl::synchronization Threads::Threads)

zerod_library(zerod_task_channel HEADERS rpc
  SOURCES task_channel.cc
  DEPS zerod_rpc zerod_worker_proto absl::synchronization)

zerod_library(zerod_worker_log SOURCES worker_log.cc DEPS zerod_core absl::time)
