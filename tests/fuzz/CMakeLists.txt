zerod_library(zerod_fuzz_targets HEADERS rpc
  SOURCES batcher_target.cc config_targets.cc data_targets.cc job_targets.cc model_targets.cc
    page_target.cc replicas_target.cc storage_targets.cc targets.cc text_targets.cc
  DEPS zerod_batcher zerod_checkpoint zerod_data zerod_model_fixture zerod_monitor zerod_plan
    zerod_prepare zerod_replicas zerod_test_paths)

zerod_test(limits_test
  SOURCES limits_test.cc targets_test.cc
  DEPS zerod_fuzz_targets zerod_model_folder)

if(ZEROD_SANITIZER STREQUAL fuzz)
  zerod_executable(fuzzer SOURCES fuzzer.cc DEPS zerod_fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
else()
  # It has no main() without libFuzzer, so here it is compiled and not linked.
  zerod_library(fuzzer SOURCES fuzzer.cc DEPS zerod_fuzz_targets)
endif()
