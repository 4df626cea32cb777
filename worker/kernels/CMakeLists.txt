zerod_library(zerod_vector_loops HEADERS none
  SOURCES cpu/layer_loops.cc cpu/vector_loops.cc
  DEPS hwy::hwy)

zerod_library(zerod_kernels HEADERS none
  SOURCES backends.cc kernels.cc layer_kernels.cc cpu/backend.cc cpu/no_gpu.cc
  DEPS zerod_core zerod_vector_loops libtorch)
target_link_libraries(zerod_kernels PRIVATE OpenMP::OpenMP_CXX)
