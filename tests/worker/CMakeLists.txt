zerod_library(zerod_test_ranks HEADERS torch_test
  SOURCES ranks.cc late_transport.cc training.cc
  DEPS zerod_engine GTest::gmock)

function(zerod_torch_test name)
  zerod_test(${name} HEADERS torch_test ${ARGN})
  target_link_libraries(${name} PRIVATE zerod_test_ranks)
endfunction()

zerod_torch_test(optimizer_test SOURCES optimizer_test.cc)
zerod_torch_test(worker_test
  SOURCES checkpoint_test.cc comm_test.cc engine_access_test.cc engine_memory_test.cc engine_misuse_test.cc
    engine_training_test.cc fp8_test.cc fused_test.cc
    host_transport_test.cc kernels_test.cc layers_test.cc recompute_test.cc remade_input_test.cc
    vocabulary_test.cc
  DEPS zerod_models)

add_subdirectory(emulator)
zerod_torch_test(cuda_kernels_test
  SOURCES cuda_twins_test.cc emulation.cc emulator_test.cc host_waits_test.cc
    packed_attention_test.cc
  DEPS zerod_emulator zerod_kernel_checks zerod_models)

zerod_torch_test(lora_test SOURCES lora_test.cc)

zerod_torch_test(streams_test
  SOURCES streams_test.cc late_device/device.cc late_device/operations.cc late_device/ranks.cc)
zerod_torch_test(device_test SOURCES device_test.cc)
