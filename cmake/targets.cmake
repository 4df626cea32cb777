# The kinds of target in this tree. Each takes a name, SOURCES, DEPS and perhaps HEADERS.
#
# Other people's headers take most of a file's build time. So they are precompiled, in sets that
# targets share, and a target's files are compiled several at a time (a unity build).
# - HEADERS names a target's set: common (the default), rpc, torch, test (a test's default),
#   rpc_test, torch_test, or none. A file still includes what it uses.
# - The names in unnamed namespaces must differ between the files of one target.

set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 8)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # The libraries are built by GCC, which names some templates as Clang did up to version 17.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fclang-abi-compat=17>)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # It takes a .cc file that a unity file includes for a header.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()

function(zerod_configure target scope)
  cmake_parse_arguments(ARG "" "HEADERS" "SOURCES;DEPS" ${ARGN})
  target_sources(${target} PRIVATE ${ARG_SOURCES})
  target_link_libraries(${target} ${scope} ${ARG_DEPS})
  target_include_directories(${target} ${scope} ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_features(${target} ${scope} cxx_std_20)
  # No implicit fused multiply-add: a result must not depend on how a loop was compiled.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${ZEROD_WERROR})
  if(NOT ARG_HEADERS)
    set(ARG_HEADERS common)
  endif()
  # A test spends its time in the code that it tests. Left unoptimised, it builds in half the time.
  if(ARG_HEADERS MATCHES "test$")
    target_compile_options(${target} PRIVATE -O0)
  endif()
  if(NOT ARG_HEADERS STREQUAL none)
    zerod_reuse_headers(${target} ${ARG_HEADERS})
  endif()
endfunction()

function(zerod_reuse_headers target set)
  target_precompile_headers(${target} REUSE_FROM zerod_${set}_headers)
  # A precompiled header serves only code of its own kind, and a program's would be -fPIE.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC -pthread)
endfunction()

# zerod_header_set(NAME INCLUDES <header>... DEPS target...)
function(zerod_header_set set)
  cmake_parse_arguments(ARG "" "" "INCLUDES;DEPS" ${ARGN})
  set(target zerod_${set}_headers)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cc CONTENT "")
  zerod_library(${target} SOURCES ${PROJECT_BINARY_DIR}/empty.cc HEADERS none
    DEPS ${ARG_DEPS} absl::statusor nlohmann_json::nlohmann_json)
  target_compile_options(${target} PRIVATE -pthread)
  if(set MATCHES "test$")
    target_compile_options(${target} PRIVATE -O0)
  endif()
  target_precompile_headers(${target} PRIVATE ${ARG_INCLUDES}
    <algorithm> <filesystem> <fstream> <iostream> <map> <random> <set> <span> <thread>
    <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_cat.h>
    <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>
    <absl/synchronization/mutex.h> <absl/time/time.h> <nlohmann/json.hpp>)
  # A precompiled header names its own folder, so it is never cached. ccache hashes the .sum in its
  # place, and so finds the objects that were compiled with it in any other folder.
  set_target_properties(${target} PROPERTIES CXX_COMPILER_LAUNCHER "" UNITY_BUILD OFF)
  file(GENERATE OUTPUT CMakeFiles/${target}.dir/cmake_pch.hxx.pch.sum
    CONTENT "$<TARGET_PROPERTY:${target},PRECOMPILE_HEADERS>")
endfunction()

function(zerod_library name)
  add_library(${name} STATIC)
  zerod_configure(${name} PUBLIC ${ARGN})
endfunction()

function(zerod_executable name)
  add_executable(${name})
  zerod_configure(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE ${ZEROD_SANITIZER_OBJECTS})
endfunction()

# A benchmark or a tool that no test runs. It is built on demand; clang-tidy checks it meanwhile.
function(zerod_tool name)
  zerod_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

# A library of NAME.cc for a test's LD_PRELOAD. It also gets into programs that have no sanitizer.
function(zerod_preloaded name)
  add_library(${name} MODULE)
  zerod_configure(${name} PRIVATE HEADERS none SOURCES ${name}.cc DEPS ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  target_compile_options(${name} PRIVATE -fno-sanitize=all)
  target_link_options(${name} PRIVATE -fno-sanitize=all)
endfunction()

function(zerod_program name)
  zerod_executable(${name} ${ARGN})
  add_dependencies(programs ${name})
  set_property(GLOBAL APPEND PROPERTY ZEROD_PROGRAMS ${name})
endfunction()

function(zerod_test name)
  if(NOT HEADERS IN_LIST ARGN)
    list(APPEND ARGN HEADERS test)
  endif()
  zerod_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE zerod_test_paths GTest::gmock GTest::gtest_main)
  # A test's label is the name of its set of headers, and that of its program.
  cmake_parse_arguments(ARG "" "HEADERS" "SOURCES;DEPS" ${ARGN})
  set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 600 LABELS ${ARG_HEADERS}/${name})
  gtest_discover_tests(${name} TEST_FILTER -ShortLease* ${discovery})
  # Beside another test, a short lease could run out because the machine is busy.
  gtest_discover_tests(${name} TEST_FILTER ShortLease* ${discovery} RUN_SERIAL ON)
endfunction()
