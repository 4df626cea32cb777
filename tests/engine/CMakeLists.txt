zerod_library(zerod_test_ranks HEADERS torch_test
  SOURCES support/late_transport.cc support/ranks.cc support/training.cc
  DEPS zerod_engine GTest::gmock)

function(zerod_torch_test name)
  zerod_test(${name} HEADERS torch_test ${ARGN})
  target_link_libraries(${name} PRIVATE zerod_test_ranks)
endfunction()

zerod_torch_test(engine_test
  SOURCES comm/comm_test.cc comm/host_transport_test.cc device/device_test.cc
    kernels/kernels_test.cc nn/fp8_test.cc nn/fused_test.cc nn/layers_test.cc nn/lora_test.cc
    nn/recompute_test.cc nn/recomputed_input_test.cc nn/together_test.cc state/disk_test.cc
    state/state_io_test.cc    torch_compat/torch_compat_test.cc zero/checkpoint_test.cc zero/engine_access_test.cc
    zero/engine_memory_test.cc zero/engine_misuse_test.cc zero/engine_training_test.cc
    zero/hybrid_test.cc zero/offload_test.cc zero/optimizer_test.cc zero/quantize_test.cc
  DEPS zerod_models)

add_subdirectory(support/emulator)
zerod_torch_test(cuda_kernels_test
  SOURCES kernels/cuda_parity_test.cc kernels/emulation.cc kernels/emulator_test.cc
    kernels/host_waits_test.cc nn/packed_attention_test.cc
  DEPS zerod_emulator zerod_kernel_checks)

zerod_torch_test(streams_test
  SOURCES count/count_test.cc count/counter.cc zero/streams_test.cc support/late_device/device.cc
    support/late_device/operations.cc support/late_device/ranks.cc
  DEPS zerod_emulator zerod_models)
