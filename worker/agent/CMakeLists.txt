zerod_library(zerod_process
  SOURCES stop_signals.cc subprocess.cc
  DEPS absl::status absl::statusor absl::strings absl::synchronization absl::time Threads::Threads)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

zerod_library(zerod_heartbeat HEADERS rpc
  SOURCES heartbeat.cc
  DEPS zerod_rpc zerod_worker_proto absl::synchronization Threads::Threads)

zerod_library(zerod_task_channel HEADERS rpc
  SOURCES task_channel.cc
  DEPS zerod_rpc zerod_worker_proto absl::synchronization)

zerod_program(zerod-worker HEADERS rpc
  SOURCES agent.cc main.cc offer.cc task_pool.cc worker_log.cc
  DEPS zerod_cli11 zerod_heartbeat zerod_host zerod_process zerod_program_query zerod_tasks
       zerod_program_flags absl::str_format)
set_source_files_properties(offer.cc PROPERTIES COMPILE_DEFINITIONS ZEROD_VERSION="${PROJECT_VERSION}")
