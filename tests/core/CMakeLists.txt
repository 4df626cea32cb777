zerod_test(core_test SOURCES exact_sum_test.cc DEPS zerod_core)
