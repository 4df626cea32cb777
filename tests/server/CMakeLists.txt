zerod_test(server_test HEADERS rpc_test
  SOURCES coordinator_test.cc job_machine_test.cc job_simulation_test.cc ../proto/wire_test.cc
          ../storage/job_store_test.cc
  DEPS zerod_client zerod_files zerod_job_machine zerod_job_store zerod_test_process)
add_dependencies(server_test zerod-server)
