# A prefix that has GNU's libiconv also has its iconv.h, which hides the C library's.
find_library(GNU_ICONV_LIBRARY iconv)
if(GNU_ICONV_LIBRARY)
  set(Iconv_IS_BUILT_IN OFF)
endif()
find_package(Iconv REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

zerod_library(zerod_core
  SOURCES batch_plan.cc best_choice.cc bucket_plan.cc exact_sum.cc job_description.cc lora_targets.cc
    replica_plan.cc step_report.cc step_rule.cc text_encoding.cc url.cc worker_counts.cc
    config/batch_shape.cc
    config/config.cc config/config_check.cc config/config_keys.cc config/config_names.cc
    config/config_optimizer.cc config/flat_json.cc config/relaxed_json.cc
  DEPS absl::int128 absl::no_destructor absl::status absl::statusor absl::strings absl::str_format
    nlohmann_json::nlohmann_json Iconv::Iconv ${PCRE2_LIBRARY})
