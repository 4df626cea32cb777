zerod_test(core_test
  SOURCES batch_plan_test.cc exact_sum_test.cc job_description_test.cc step_rule_test.cc
    worker_counts_test.cc config/config_keys_test.cc config/config_test.cc
  DEPS zerod_plan)
