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

# libtorch_cuda is for the few files that include CUDA's headers. Link it privately, in a target
# with HEADERS none.
if(ZEROD_DEVICE STREQUAL cuda)
  find_library(LIBTORCH_CUDA torch_cuda REQUIRED)
  find_library(LIBTORCH_C10_CUDA c10_cuda REQUIRED)
  # A wheel has its libraries under their versioned names only.
  find_library(NCCL_LIBRARY NAMES libnccl.so.2 REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
  find_path(CUSOLVER_INCLUDE_DIR cusolverDn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)

  # No symbol of libtorch_cuda need be named: it registers its kernels when it is loaded.
  target_link_libraries(libtorch INTERFACE
    "-Wl,--push-state,--no-as-needed,${LIBTORCH_CUDA},--pop-state")

  add_library(libtorch_cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(libtorch_cuda INTERFACE
    ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${CUSOLVER_INCLUDE_DIR})
  target_link_libraries(libtorch_cuda INTERFACE
    libtorch ${LIBTORCH_C10_CUDA} ${NCCL_LIBRARY} CUDA::cudart)
  target_compile_definitions(libtorch_cuda INTERFACE USE_C10D_NCCL)
endif()

zerod_header_set(torch DEPS libtorch
  INCLUDES <ATen/ATen.h> <torch/csrc/autograd/custom_function.h> <torch/nn/module.h>
           <torch/optim/optimizer.h>)
