zerod_library(zerod_core
  SOURCES batch_plan.cc exact_sum.cc job_bounds.cc step_report.cc step_rule.cc
    config/batch_shape.cc config/config.cc config/config_check.cc config/config_keys.cc
    config/config_names.cc config/config_optimizer.cc config/config_overrides.cc
    config/flat_json.cc config/relaxed_json.cc config/resolve_config.cc model/lora_layout.cc
    model/model_parameters.cc model/model_rope.cc model/model_spec.cc plan/memory_estimate.cc
    plan/memory_fit.cc plan/plan_report.cc
  DEPS absl::no_destructor absl::status absl::statusor absl::strings absl::str_format
       nlohmann_json::nlohmann_json)
