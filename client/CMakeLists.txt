zerod_library(zerod_client HEADERS rpc
  SOURCES client.cc
  DEPS zerod_control_proto zerod_rpc absl::synchronization)

zerod_program(zerod HEADERS rpc
  SOURCES console.cc earlier_job.cc export.cc job_description.cc job_report.cc job_runner.cc
          local_cluster.cc main.cc out_folder.cc prepare_job.cc progress.cc steer.cc train.cc
  DEPS zerod_checkpoint zerod_cli11 zerod_client zerod_data zerod_export_checkpoint zerod_files
       zerod_host zerod_hub zerod_job_store zerod_model_folder zerod_process zerod_proto_convert
       absl::crc32c)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS ZEROD_VERSION="${PROJECT_VERSION}")
add_dependencies(zerod zerod-server zerod-worker)
