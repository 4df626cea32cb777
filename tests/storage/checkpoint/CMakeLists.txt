zerod_test(checkpoint_test
  SOURCES crash_test.cc checkpoint_test.cc
  DEPS zerod_checkpoint)

zerod_test(export_test
  SOURCES export_test.cc
  DEPS zerod_export_checkpoint zerod_model_fixture zerod_test_process)
add_dependencies(export_test zerod)
