zerod_library(zerod_client HEADERS rpc
  SOURCES client.cc
  DEPS zerod_control_proto zerod_rpc absl::synchronization)

zerod_program(zerod HEADERS rpc
  SOURCES console.cc export.cc job_runner.cc local_cluster.cc main.cc progress.cc steer.cc train.cc
          train_command.cc
  DEPS zerod_cli11 zerod_client zerod_export_checkpoint zerod_prepare zerod_process zerod_train_flags)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS ZEROD_VERSION="${PROJECT_VERSION}")
add_dependencies(zerod zerod-server zerod-worker)
