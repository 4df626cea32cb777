zerod_library(zerod_process
  SOURCES stop_signals.cc subprocess.cc
  DEPS absl::cleanup absl::status absl::statusor absl::strings absl::synchronization absl::time
       Threads::Threads)

zerod_library(zerod_heartbeat HEADERS rpc
  SOURCES heartbeat.cc
  DEPS zerod_rpc zerod_worker_proto absl::synchronization Threads::Threads)

zerod_library(zerod_coordinator_link HEADERS rpc
  SOURCES ${PROJECT_SOURCE_DIR}/worker/rank/coordinator_link.cc
  DEPS zerod_heartbeat zerod_proto_convert absl::str_format)

zerod_program(zerod-worker HEADERS rpc
  SOURCES agent.cc main.cc
  DEPS zerod_heartbeat zerod_process zerod_cli11 absl::str_format)
