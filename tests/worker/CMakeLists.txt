zerod_executable(wrong_selftest HEADERS torch SOURCES selftest/wrong_kernels.cc DEPS zerod_selftest)

zerod_test(selftest_test SOURCES selftest/selftest_test.cc DEPS zerod_test_process)
add_dependencies(selftest_test wrong_selftest zerod-selftest)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

zerod_test(agent_test HEADERS rpc_test
  SOURCES agent/batcher_test.cc replicas/replica_store_test.cc DEPS zerod_batcher zerod_replicas)

zerod_executable(faulty_rank HEADERS torch SOURCES rank/faulty_rank.cc DEPS zerod_trainer)

zerod_torch_test(rank_test
  SOURCES rank/evaluation_test.cc rank/faults_test.cc rank/lora_test.cc rank/packing_test.cc
    rank/plain_model.cc rank/trace_test.cc rank/train_test.cc
  DEPS zerod_model_fixture zerod_test_process zerod_trainer)
add_dependencies(rank_test zerod zerod-rank faulty_rank)
