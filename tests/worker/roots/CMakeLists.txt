zerod_test(roots_test SOURCES roots_test.cc DEPS zerod_roots)
