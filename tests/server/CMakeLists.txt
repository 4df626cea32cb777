find_program(ZEROD_OPENSSL openssl REQUIRED)

zerod_test(server_test HEADERS rpc_test
  SOURCES access_test.cc coordinator_test.cc job_machine_test.cc job_simulation_test.cc
          queue_test.cc scheduler_test.cc task_test.cc ../proto/wire_test.cc
          ../storage/job_store_test.cc
  DEPS zerod_access zerod_client zerod_coordinator zerod_files zerod_test_process)
set_source_files_properties(access_test.cc PROPERTIES
  COMPILE_DEFINITIONS ZEROD_OPENSSL="${ZEROD_OPENSSL}")
add_dependencies(server_test zerod-server)
