zerod_executable(wrong_selftest HEADERS none SOURCES wrong_kernels.cc DEPS zerod_selftest)

zerod_test(selftest_test SOURCES selftest_test.cc DEPS zerod_test_process)
add_dependencies(selftest_test wrong_selftest zerod-selftest)
