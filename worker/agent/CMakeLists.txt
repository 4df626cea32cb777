zerod_program(zerod-worker HEADERS rpc
  SOURCES agent.cc main.cc offer.cc task_pool.cc
  DEPS zerod_cli11 zerod_heartbeat zerod_host zerod_process zerod_program_query zerod_tasks
       zerod_program_flags zerod_worker_log absl::str_format)
set_source_files_properties(offer.cc PROPERTIES COMPILE_DEFINITIONS ZEROD_VERSION="${PROJECT_VERSION}")
