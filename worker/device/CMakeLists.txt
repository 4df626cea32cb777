if(ZEROD_DEVICE STREQUAL cuda)
  zerod_library(zerod_gpu_runtime HEADERS none
    SOURCES cuda.cc cuda_nccl.cc
    DEPS libtorch absl::strings)
  target_link_libraries(zerod_gpu_runtime PRIVATE libtorch_cuda absl::str_format)
else()
  zerod_library(zerod_gpu_runtime HEADERS torch SOURCES no_cuda.cc DEPS libtorch)
endif()

zerod_library(zerod_device HEADERS torch
  SOURCES device.cc
  DEPS zerod_gpu_runtime zerod_host libtorch absl::str_format)
