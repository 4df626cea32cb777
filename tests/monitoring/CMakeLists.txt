find_package(CURL REQUIRED)

zerod_test(tensorboard_test SOURCES tensorboard_test.cc DEPS zerod_tensorboard)

zerod_test(monitor_test HEADERS rpc_test
  SOURCES monitor_test.cc
  DEPS zerod_files zerod_monitor CURL::libcurl)
