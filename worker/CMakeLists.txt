include(${PROJECT_SOURCE_DIR}/cmake/libtorch.cmake)
find_package(hwy CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_subdirectory(device)
add_subdirectory(kernels)

# The library of include/zerod/.
zerod_library(zerod_engine HEADERS torch
  SOURCES comm/backend_transport.cc comm/communicator.cc comm/connect.cc comm/environment.cc
    comm/gloo_transport.cc comm/host_transport.cc comm/neighbours.cc comm/shared_memory.cc
    comm/staged_transport.cc comm/streams.cc comm/world.cc engine/bucket.cc engine/buffer_pool.cc
    engine/checkpoint_load.cc engine/checkpoint_save.cc engine/construction.cc engine/engine.cc
    engine/engine_core.cc engine/fused_optimizer.cc engine/gradient_exchange.cc
    engine/gradient_reducer.cc engine/hidden_parameter.cc engine/scheduler.cc
    engine/sharded_model.cc engine/state_access.cc engine/tensor_heap.cc engine/user_optimizer.cc
    kernels/products.cc nn/fp8.cc nn/fused.cc nn/linear.cc nn/lora.cc nn/packed_attention.cc
    nn/recompute.cc nn/remade_input.cc nn/tiled_linear.cc
  DEPS zerod_checkpoint zerod_core zerod_device zerod_host zerod_kernels libtorch absl::cleanup
       absl::time Threads::Threads)
target_include_directories(zerod_engine SYSTEM PRIVATE comm/gloo_shim)
add_library(zerod::zerod ALIAS zerod_engine)

zerod_library(zerod_models HEADERS torch
  SOURCES models/attention.cc models/causal_lm.cc models/gpt2.cc models/layers.cc models/llama.cc
    models/random_weights.cc models/vocabulary.cc
  DEPS zerod_engine)

add_subdirectory(models/folder)
add_subdirectory(selftest)

# All above builds without gRPC and RocksDB.
if(ZEROD_ENGINE_ONLY)
  return()
endif()

foreach(folder agent data link rank roots tasks tensorboard)
  add_subdirectory(${folder})
endforeach()
