zerod_test(cluster_test
  SOURCES access_test.cc cluster_fixture.cc end_to_end_test.cc pool_test.cc
  DEPS zerod_model_fixture zerod_test_process)
add_dependencies(cluster_test fake_rank zerod zerod-rank)
