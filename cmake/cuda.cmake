# The .cu files. They include no LibTorch header, so nvcc alone builds them, in any build that has
# ZEROD_CUDA_KERNELS. The target cuda_kernels is all of them.

if(NOT ZEROD_CUDA_KERNELS)
  return()
endif()

# Machine code serves later cards of the same major version. The PTX serves every other from 8.0 on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real 100-real)
endif()
# LibTorch's, so that both agree on the current device and the last error.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
# Debian 12's CMake does not know that nvcc has that standard.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

add_custom_target(cuda_kernels)

# zerod_cuda_library(NAME SOURCES file.cu... DEPS target...)
function(zerod_cuda_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS} CUDA::cudart)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  # No implicit fused multiply-add, so that a kernel rounds as its CPU version does.
  target_compile_options(${name} PRIVATE --fmad=false --expt-relaxed-constexpr
    -Xcompiler=-Wall,-Wextra,-ffp-contract=off -Xptxas=--warn-on-spills)
  set_target_properties(${name} PROPERTIES COMPILE_WARNING_AS_ERROR ${ZEROD_WERROR} UNITY_BUILD OFF)
  add_dependencies(cuda_kernels ${name})
endfunction()
