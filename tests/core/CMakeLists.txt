zerod_test(core_test
  SOURCES
    batch_plan_test.cc config_keys_test.cc config_test.cc exact_sum_test.cc job_bounds_test.cc
    lora_layout_test.cc memory_fit_test.cc model_spec_test.cc resolve_config_test.cc
    step_rule_test.cc
  DEPS zerod_core)

foreach(case InstallsAFileWithTheRightChecksum LeavesNothingOfAFileThatIsNotThePinnedOne
    LeavesNothingOfAFailedDownload)
  add_test(NAME GetMicromamba.${case}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/get_micromamba_test.sh ${case})
  set_tests_properties(GetMicromamba.${case} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
