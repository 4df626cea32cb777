zerod_library(zerod_store_server HEADERS test SOURCES store_server.cc DEPS zerod_test_process)

# As one test, since a new SeaweedFS takes its first write only after 15 s.
zerod_executable(store_test HEADERS test SOURCES store_test.cc
  DEPS zerod_checkpoint zerod_model_fixture zerod_s3 zerod_store_server GTest::gtest_main)
add_dependencies(store_test zerod zerod-rank)
add_test(NAME Store COMMAND store_test)
set_tests_properties(Store PROPERTIES TIMEOUT 900 LABELS test/store_test)
