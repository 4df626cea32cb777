find_package(CURL REQUIRED)

zerod_test(served_test
  SOURCES served_test.cc
  DEPS zerod_model_fixture zerod_test_process CURL::libcurl)
add_dependencies(served_test fake_rank zerod zerod-rank)
