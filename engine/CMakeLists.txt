include(${PROJECT_SOURCE_DIR}/cmake/libtorch.cmake)
add_subdirectory(kernels)
find_library(UV_LIBRARY uv REQUIRED)
find_path(UV_INCLUDE_DIR uv.h REQUIRED)

# The library of include/zerod/.
zerod_library(zerod_engine HEADERS torch
  SOURCES comm/backend_transport.cc comm/communicator.cc comm/connect.cc comm/environment.cc
    comm/gloo_transport.cc comm/host_transport.cc comm/neighbours.cc comm/shared_memory.cc
    comm/staged_transport.cc comm/tree_reduction.cc comm/world.cc device/device.cc device/streams.cc device/tensor_heap.cc
    nn/fp8.cc nn/fused.cc nn/linear.cc nn/linear_function.cc nn/lora.cc nn/packed_attention.cc
    nn/recompute.cc nn/recomputed_input.cc nn/tiled_linear.cc state/checkpoint_folder.cc
    state/disk.cc state/flat_array.cc state/packed_arrays.cc
    state/state_save.cc torch_compat/autograd.cc torch_compat/c10d.cc torch_compat/functorch.cc
    torch_compat/hidden_parameter.cc torch_compat/skip_init.cc zero/bucket.cc zero/buffer_pool.cc
    zero/construction.cc zero/engine.cc zero/engine_core.cc zero/engine_state.cc
    zero/fused_optimizer.cc zero/gradient_exchange.cc zero/gradient_reducer.cc zero/lamb.cc
    zero/moments.cc zero/muon.cc zero/scheduler.cc
    zero/sharded_model.cc zero/state_access.cc zero/state_loader.cc zero/user_optimizer.cc
  DEPS zerod_checkpoint zerod_host zerod_kernels libtorch absl::cleanup ${UV_LIBRARY})
target_include_directories(zerod_engine SYSTEM PRIVATE torch_compat/gloo_shim ${UV_INCLUDE_DIR})
# Its headers do not compile after those of LibTorch's older vmap.
set_source_files_properties(torch_compat/functorch.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_library(zerod::zerod ALIAS zerod_engine)

if(ZEROD_DEVICE STREQUAL cuda)
  zerod_library(zerod_gpu_runtime HEADERS none
    SOURCES device/cuda.cc torch_compat/cuda_nccl.cc
    DEPS libtorch absl::strings)
  target_link_libraries(zerod_gpu_runtime PRIVATE libtorch_cuda absl::str_format)
  target_link_libraries(zerod_engine PUBLIC zerod_gpu_runtime)
else()
  target_sources(zerod_engine PRIVATE device/no_cuda.cc)
endif()
