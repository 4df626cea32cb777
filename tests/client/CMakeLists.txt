zerod_executable(fake_rank SOURCES fake_rank.cc DEPS zerod_checkpoint zerod_link)

zerod_preloaded(limited_fs)

zerod_test(client_test
  SOURCES command_line_test.cc gpus_test.cc plan_test.cc train_data_test.cc train_failure_test.cc
    train_input_test.cc train_resume_test.cc train_steer_test.cc train_test.cc
    train_model_test.cc train_out_test.cc
  DEPS zerod_checkpoint zerod_model_fixture zerod_test_process zerod_token_cache)
add_dependencies(client_test fake_rank limited_fs zerod zerod-rank)

zerod_test(client_library_test HEADERS rpc_test
  SOURCES library_test.cc page_test.cc
  DEPS zerod_client zerod_page zerod_test_process)
add_dependencies(client_library_test zerod)
