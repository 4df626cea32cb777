zerod_test(cluster_test
  SOURCES access_test.cc cluster_fixture.cc end_to_end_test.cc own_model_test.cc parameter_test.cc
          pool_test.cc slurm_test.cc tasks_test.cc team_test.cc
  DEPS zerod_model_fixture zerod_test_process)
add_dependencies(cluster_test fake_rank spirals zerod zerod-rank)
