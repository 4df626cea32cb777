# The kinds of target in this tree. Each takes a name, SOURCES and DEPS.

function(zerod_configure target scope)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  target_sources(${target} PRIVATE ${ARG_SOURCES})
  target_link_libraries(${target} ${scope} ${ARG_DEPS})
  target_include_directories(${target} ${scope} ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  # No implicit fused multiply-add: a result must not depend on how a loop was compiled.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${PROJECT_IS_TOP_LEVEL})
endfunction()

function(zerod_library name)
  add_library(${name} STATIC)
  zerod_configure(${name} PUBLIC ${ARGN})
endfunction()

function(zerod_executable name)
  add_executable(${name})
  zerod_configure(${name} PRIVATE ${ARGN})
endfunction()

function(zerod_program name)
  zerod_executable(${name} ${ARGN})
  add_dependencies(programs ${name})
endfunction()

function(zerod_test name)
  zerod_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE
    ZEROD_SOURCE_DIR="${PROJECT_SOURCE_DIR}" ZEROD_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 600)
endfunction()
