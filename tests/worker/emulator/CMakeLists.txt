# The CUDA kernels' own files, compiled as C++ against this folder's stand-ins for CUDA's headers.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/worker/kernels/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
zerod_library(zerod_emulator HEADERS none SOURCES backend.cc grid.cc ${kernels})
target_include_directories(zerod_emulator SYSTEM BEFORE PRIVATE .)
# Their namespace is renamed, since a CUDA build has the real ones too.
target_compile_definitions(zerod_emulator PRIVATE cuda=emulated_cuda)
# A vector load that is not aligned stops the program, as it does on a GPU.
target_compile_options(zerod_emulator PRIVATE
  -O0 -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-undefined-trap-on-error)
