zerod_test(core_test
  SOURCES batch_plan_test.cc exact_sum_test.cc job_bounds_test.cc step_rule_test.cc
    config/config_keys_test.cc config/config_test.cc config/resolve_config_test.cc
    model/lora_layout_test.cc model/model_spec_test.cc plan/memory_fit_test.cc
  DEPS zerod_core)
