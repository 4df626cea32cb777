zerod_test(data_test
  SOURCES prepare_data_test.cc readers_test.cc rows_test.cc
  DEPS zerod_data zerod_model_fixture)
add_dependencies(data_test zerod-parquet)
