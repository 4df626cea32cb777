zerod_test(data_test
  SOURCES prepare_data_test.cc
  DEPS zerod_data zerod_model_fixture)
