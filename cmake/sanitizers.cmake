# The builds of `tests/run sanitize` and `tests/run fuzz`, with Clang.

set(ZEROD_SANITIZER "" CACHE STRING "address (with undefined behaviour), thread, or fuzz")
if(NOT ZEROD_SANITIZER)
  return()
endif()

set(address_checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
if(ZEROD_SANITIZER STREQUAL address)
  add_compile_options(${address_checks} -Og -D_GLIBCXX_ASSERTIONS)
  add_link_options(${address_checks})
  set(ZEROD_SANITIZER_OBJECTS zerod_confined)
elseif(ZEROD_SANITIZER STREQUAL thread)
  add_compile_options(-fsanitize=thread -Og)
  add_link_options(-fsanitize=thread)
  set(ZEROD_SANITIZER_OBJECTS zerod_library_order)
elseif(ZEROD_SANITIZER STREQUAL fuzz)
  add_compile_options(${address_checks} -fsanitize=fuzzer-no-link -O1 -D_GLIBCXX_ASSERTIONS
    -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
  add_link_options(${address_checks})
else()
  message(FATAL_ERROR "ZEROD_SANITIZER is address, thread or fuzz, not ${ZEROD_SANITIZER}")
endif()

add_compile_options(-g1 -fno-omit-frame-pointer)
# Not SYSTEM: conda's Clang puts its own system folder before any other.
include_directories(BEFORE ${PROJECT_SOURCE_DIR}/tests/sanitize/shim)
