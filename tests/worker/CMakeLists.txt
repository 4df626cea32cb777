# Tests spend their time inside LibTorch and the engine, so their own code is not optimised: that
# halves its build time.
zerod_library(zerod_test_ranks
  SOURCES ranks.cc late_transport.cc training.cc
  DEPS zerod_engine GTest::gmock)
target_compile_options(zerod_test_ranks PUBLIC -O0)
target_precompile_headers(zerod_test_ranks PRIVATE <torch/torch.h> <gmock/gmock.h>)

function(zerod_torch_test name)
  zerod_test(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE zerod_test_ranks)
  zerod_reuse_headers(${name} zerod_test_ranks)
endfunction()

zerod_torch_test(worker_test
  SOURCES checkpoint_test.cc comm_test.cc engine_access_test.cc engine_memory_test.cc engine_misuse_test.cc
    engine_training_test.cc fp8_test.cc kernels_test.cc layers_test.cc recompute_test.cc vocabulary_test.cc
  DEPS zerod_models)
