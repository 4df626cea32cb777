zerod_library(zerod_model_fixture SOURCES model_fixture.cc DEPS zerod_core zerod_files)

zerod_library(zerod_test_process HEADERS test
  SOURCES process.cc train_run.cc
  DEPS zerod_process GTest::gmock nlohmann_json::nlohmann_json)
target_compile_definitions(zerod_test_process PRIVATE ZEROD_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
