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

zerod_header_set(torch DEPS libtorch
  INCLUDES <ATen/ATen.h> <torch/csrc/autograd/custom_function.h> <torch/nn/module.h>
           <torch/optim/optimizer.h>)
