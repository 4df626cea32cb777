# The CUDA kernels' own files, compiled as C++ against this folder's stand-ins for CUDA's headers.
# A glob that is checked at each build would leave Ninja with work at every `./zerod`.
set(folder ${PROJECT_SOURCE_DIR}/engine/kernels)
file(GLOB kernels ${folder}/cuda/*.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/CMakeLists.txt)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
zerod_library(zerod_emulator HEADERS none SOURCES backend.cc grid.cc ${kernels})
set_target_properties(zerod_emulator PROPERTIES UNITY_BUILD OFF)  # As nvcc compiles them.
target_include_directories(zerod_emulator SYSTEM BEFORE PRIVATE .)
# Their namespace is renamed, since a CUDA build has the real ones too.
target_compile_definitions(zerod_emulator PRIVATE cuda=emulated_cuda)
# A vector load that is not aligned stops the program, as it does on a GPU.
target_compile_options(zerod_emulator PRIVATE
  -O0 -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-undefined-trap-on-error)
