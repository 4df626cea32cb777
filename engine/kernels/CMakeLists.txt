find_package(hwy CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

zerod_library(zerod_vector_loops HEADERS none
  SOURCES cpu/layer_loops.cc cpu/product_loops.cc cpu/vector_loops.cc
  DEPS hwy::hwy)
# Each file includes itself, once for each instruction set.
set_target_properties(zerod_vector_loops PROPERTIES UNITY_BUILD OFF)

zerod_library(zerod_kernels HEADERS none
  SOURCES attention.cc backends.cc kernels.cc layer_kernels.cc products.cc cpu/backend.cc
  DEPS zerod_core zerod_host zerod_vector_loops libtorch)
target_link_libraries(zerod_kernels PRIVATE OpenMP::OpenMP_CXX)

if(ZEROD_CUDA_KERNELS)
  zerod_cuda_library(zerod_cuda_kernels
    SOURCES cuda/fp8.cu cuda/layers.cu cuda/norms.cu cuda/step.cu)
endif()

if(ZEROD_DEVICE STREQUAL cuda)
  zerod_library(zerod_cuda_stream HEADERS none SOURCES cuda/current_stream.cc DEPS
    zerod_cuda_kernels)
  target_link_libraries(zerod_cuda_stream PRIVATE libtorch_cuda)
  target_link_libraries(zerod_kernels PRIVATE zerod_cuda_stream)
else()
  target_sources(zerod_kernels PRIVATE cpu/no_gpu.cc)
endif()
