zerod_executable(faulty_rank HEADERS torch SOURCES faulty_rank.cc DEPS zerod_trainer)

zerod_torch_test(train_test
  SOURCES plain_model.cc train_test.cc
  DEPS zerod_model_fixture zerod_model_folder zerod_test_process)
add_dependencies(train_test zerod zerod-rank)

zerod_torch_test(models_test
  SOURCES evaluation_test.cc lora_test.cc packing_test.cc plain_model.cc
  DEPS zerod_model_fixture zerod_test_process zerod_trainer)
add_dependencies(models_test zerod zerod-rank faulty_rank)

zerod_test(faults_test SOURCES faults_test.cc trace_test.cc DEPS zerod_model_fixture zerod_test_process)
add_dependencies(faults_test zerod zerod-rank faulty_rank)
