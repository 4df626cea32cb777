zerod_executable(faulty_rank HEADERS torch SOURCES faulty_rank.cc DEPS zerod_trainer)

zerod_torch_test(train_test
  SOURCES plain_model.cc train_test.cc
  DEPS zerod_model_fixture zerod_model_folder zerod_test_process)
add_dependencies(train_test zerod zerod-rank)

zerod_test(faults_test SOURCES faults_test.cc DEPS zerod_model_fixture zerod_test_process)
add_dependencies(faults_test zerod faulty_rank)
