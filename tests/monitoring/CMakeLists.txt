find_package(CURL REQUIRED)

zerod_test(tensorboard_test SOURCES tensorboard_test.cc DEPS zerod_tensorboard)

zerod_test(monitor_test HEADERS rpc_test
  SOURCES monitor_test.cc
  DEPS zerod_files zerod_monitor CURL::libcurl)

zerod_test(served_test
  SOURCES served_test.cc
  DEPS zerod_model_fixture zerod_test_process CURL::libcurl)
add_dependencies(served_test fake_rank zerod zerod-rank)
