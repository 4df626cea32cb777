zerod_test(compatibility_test SOURCES stored_run_test.cc DEPS zerod_files zerod_test_process)
add_dependencies(compatibility_test zerod zerod-rank)
