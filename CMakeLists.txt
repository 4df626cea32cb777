cmake_minimum_required(VERSION 3.25)
project(zerod VERSION 0.1.0 LANGUAGES C CXX)

option(ZEROD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/targets.cmake)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

zerod_header_set(common)

# What `./zerod` builds: every zerod_program().
add_custom_target(programs)

add_subdirectory(core)
include(storage/files.cmake)
add_subdirectory(storage/checkpoint)
add_subdirectory(worker/data)
add_subdirectory(worker/models/folder)
add_subdirectory(worker/tensorboard)

include(cmake/cli11.cmake)
add_subdirectory(cli)
add_subdirectory(proto)
include(storage/job_store.cmake)
add_subdirectory(server)
add_subdirectory(worker/roots)
add_subdirectory(worker/prepare)
add_subdirectory(worker/tasks)
add_subdirectory(worker/agent)
add_subdirectory(client)
add_subdirectory(worker)
add_subdirectory(worker/rank)

if(ZEROD_TESTS)
  enable_testing()
  find_package(GTest CONFIG REQUIRED)
  include(GoogleTest)
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
