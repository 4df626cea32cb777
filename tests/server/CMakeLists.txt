find_package(CURL REQUIRED)
find_program(ZEROD_OPENSSL openssl REQUIRED)

zerod_test(server_test HEADERS rpc_test
  SOURCES access_test.cc commit_queue_test.cc coordinator_test.cc queue_test.cc task_test.cc team_test.cc
    ../rpc/wire_test.cc
    ../storage/job_store/job_store_test.cc jobs/job_machine_test.cc jobs/job_simulation_test.cc
    jobs/scheduler_test.cc pool/standings_test.cc
  DEPS zerod_rpc zerod_client zerod_coordinator zerod_files zerod_link zerod_test_process CURL::libcurl)
set_source_files_properties(access_test.cc PROPERTIES
  COMPILE_DEFINITIONS ZEROD_OPENSSL="${ZEROD_OPENSSL}")
add_dependencies(server_test zerod-server)

zerod_test(monitor_test HEADERS rpc_test
  SOURCES monitor/monitor_test.cc
  DEPS zerod_files zerod_monitor CURL::libcurl)
