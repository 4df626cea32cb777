zerod_library(zerod_test_paths HEADERS none SOURCES paths.cc)
target_compile_definitions(zerod_test_paths PRIVATE
  ZEROD_SOURCE_DIR="${PROJECT_SOURCE_DIR}" ZEROD_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

zerod_library(zerod_model_fixture SOURCES model_fixture.cc DEPS zerod_files zerod_model_spec)

zerod_library(zerod_test_process HEADERS test
  SOURCES process.cc train_run.cc
  DEPS zerod_host zerod_test_paths GTest::gmock nlohmann_json::nlohmann_json)
