zerod_library(zerod_core
  SOURCES
    batch_plan.cc batch_shape.cc config.cc config_check.cc config_keys.cc config_names.cc
    config_optimizer.cc config_overrides.cc exact_sum.cc flat_json.cc job_bounds.cc lora_layout.cc
    memory_estimate.cc memory_fit.cc model_parameters.cc model_rope.cc model_spec.cc plan_report.cc
    relaxed_json.cc resolve_config.cc step_report.cc step_rule.cc
  DEPS absl::no_destructor absl::status absl::statusor absl::strings absl::str_format
       nlohmann_json::nlohmann_json)
