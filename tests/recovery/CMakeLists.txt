zerod_test(recovery_test HEADERS rpc_test
  SOURCES recovery_test.cc
  DEPS zerod_model_fixture zerod_rpc zerod_test_process zerod_worker_proto)
add_dependencies(recovery_test zerod zerod-rank)
