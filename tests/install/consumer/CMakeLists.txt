# A project outside zerod's tree. tests/install/check copies two of the examples in.
cmake_minimum_required(VERSION 3.28)
project(consumer LANGUAGES CXX)

if(ZEROD_URL)
  include(FetchContent)
  FetchContent_Declare(zerod GIT_REPOSITORY ${ZEROD_URL} GIT_TAG ${ZEROD_TAG} EXCLUDE_FROM_ALL)
  FetchContent_MakeAvailable(zerod)
else()
  find_package(zerod 0.1 REQUIRED)
  add_executable(spirals spirals.cc)
  target_link_libraries(spirals PRIVATE zerod::job)
endif()

add_executable(autoencoder autoencoder.cc)
target_link_libraries(autoencoder PRIVATE zerod::zerod)
