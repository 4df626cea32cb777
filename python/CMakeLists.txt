# The module zerod._C, for the interpreter ZEROD_PYTHON and its PyTorch. It goes to python/zerod/ in
# the build folder, with a note of that PyTorch's version.

execute_process(COMMAND ${ZEROD_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/backend/environment.py
  OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
foreach(key python_include pybind11_include torch_python torch_version suffix)
  string(JSON ${key} GET ${found} ${key})
endforeach()
set(package ${PROJECT_BINARY_DIR}/python/zerod)
file(CONFIGURE OUTPUT ${package}/_built_for.py CONTENT "TORCH = \"${torch_version}\"\n")

# Only pybind11: beside it, a PyTorch wheel has the headers of an old Protobuf.
set(headers ${CMAKE_CURRENT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${headers})
file(CREATE_LINK ${pybind11_include}/pybind11 ${headers}/pybind11 SYMBOLIC)
add_library(python_headers INTERFACE IMPORTED)
target_include_directories(python_headers INTERFACE ${python_include} ${headers})

zerod_library(zerod_python_client HEADERS rpc SOURCES binding/client.cc
  DEPS zerod_client python_headers)

add_library(zerod_python MODULE)
zerod_configure(zerod_python PRIVATE HEADERS torch
  SOURCES binding/checkpoint.cc binding/config.cc binding/engine.cc binding/foreign_state.cc binding/module.cc
    binding/python_optimizer.cc binding/rank.cc binding/transformers_rank.cc binding/world.cc
  DEPS zerod_python_client zerod_token_workload ${torch_python})
# pybind11's types are hidden, and GCC warns of each class of ours that has one as a member.
target_compile_options(zerod_python PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-attributes>)
set_target_properties(zerod_python PROPERTIES
  PREFIX "" OUTPUT_NAME _C SUFFIX ${suffix} LIBRARY_OUTPUT_DIRECTORY ${package})
