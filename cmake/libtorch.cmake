# The target libtorch. LibTorch's own CMake package also looks for MKL, Protobuf and CUDA, none of
# which a program that only links it needs. For the LibTorch in a PyTorch wheel, put the wheel's
# `torch` folder on CMAKE_PREFIX_PATH.

find_path(LIBTORCH_INCLUDE_DIR torch/csrc/api/include/torch/torch.h REQUIRED)
find_library(LIBTORCH_CPU torch_cpu REQUIRED)
find_library(LIBTORCH_C10 c10 REQUIRED)

add_library(libtorch INTERFACE IMPORTED GLOBAL)
target_include_directories(libtorch INTERFACE
  ${LIBTORCH_INCLUDE_DIR} ${LIBTORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(libtorch INTERFACE ${LIBTORCH_CPU} ${LIBTORCH_C10} Threads::Threads)
target_compile_definitions(libtorch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)

# LibTorch's headers take most of a file's build time, so they are compiled once for all targets.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/torch_headers.cc CONTENT "")
zerod_library(zerod_torch_headers SOURCES ${PROJECT_BINARY_DIR}/torch_headers.cc DEPS libtorch)
target_precompile_headers(zerod_torch_headers PRIVATE
  <ATen/ATen.h> <torch/nn/module.h> <torch/optim/optimizer.h>)

function(zerod_reuse_headers target source_target)
  target_precompile_headers(${target} REUSE_FROM ${source_target})
  # A precompiled header serves only code of its own kind, and a program's would be -fPIE.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()
