zerod_test(model_folder_test
  SOURCES hub_test.cc model_folder_test.cc
  DEPS zerod_hub zerod_model_fixture absl::synchronization)
