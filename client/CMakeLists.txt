find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(utf8proc CONFIG REQUIRED)

zerod_library(zerod_client HEADERS rpc
  SOURCES caller.cc client.cc
  DEPS zerod_control_proto zerod_files zerod_rpc absl::synchronization)

zerod_library(zerod_page SOURCES terminal/page.cc DEPS absl::str_format absl::strings utf8proc::utf8proc)

zerod_program(zerod HEADERS rpc
  SOURCES main.cc commands/certificates.cc commands/completion.cc commands/credentials.cc
    commands/daemons.cc commands/export.cc commands/import.cc
    commands/param.cc commands/plan.cc commands/remote.cc
    commands/reports.cc commands/results.cc commands/run.cc commands/steer.cc commands/submit.cc
    commands/train.cc commands/upkeep.cc commands/watch.cc commands/worker_group.cc local/job_runner.cc
    local/local_cluster.cc local/run_script.cc local/train.cc terminal/console.cc
    terminal/job_view.cc terminal/progress.cc
  DEPS zerod_client zerod_page zerod_prepare zerod_s3 OpenSSL::Crypto)
add_dependencies(zerod zerod-server zerod-worker)
