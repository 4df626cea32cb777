find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(utf8proc CONFIG REQUIRED)

zerod_library(zerod_client HEADERS rpc
  SOURCES caller.cc client.cc
  DEPS zerod_control_proto zerod_files zerod_rpc absl::synchronization)

zerod_library(zerod_page SOURCES page.cc DEPS absl::str_format absl::strings utf8proc::utf8proc)

zerod_program(zerod HEADERS rpc
  SOURCES certificates.cc completion_command.cc console.cc credentials.cc daemons.cc export.cc
          job_runner.cc job_view.cc
          local_cluster.cc main.cc param.cc plan.cc progress.cc remote.cc reports.cc results.cc
          steer.cc submit.cc train.cc train_command.cc watch.cc worker_group.cc
  DEPS zerod_cli11 zerod_client zerod_export_checkpoint zerod_page zerod_prepare zerod_process
       zerod_program_flags zerod_train_flags OpenSSL::Crypto)
add_dependencies(zerod zerod-server zerod-worker)
