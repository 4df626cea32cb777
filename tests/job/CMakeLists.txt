zerod_test(job_test
  SOURCES output/tensorboard_test.cc plan/memory_fit_test.cc plan/resolve_config_test.cc
  DEPS zerod_job_output zerod_plan)
