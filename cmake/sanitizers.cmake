# The builds of `tests/run sanitize` and `tests/run fuzz`.

set(ZEROD_SANITIZER "" CACHE STRING "address (with undefined behaviour), thread, or fuzz (Clang)")
if(NOT ZEROD_SANITIZER)
  return()
endif()

set(address_checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
if(ZEROD_SANITIZER STREQUAL address)
  add_compile_options(${address_checks} -Og -D_GLIBCXX_ASSERTIONS)
  # With these, GCC does not take a function's address for a constant, as Abseil's hash maps need.
  add_compile_options(-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
  # As shared libraries, only one of GCC's two would write its reports where it is told to.
  add_link_options(${address_checks} -static-libasan -static-libubsan)
  set(ZEROD_SANITIZER_OBJECTS zerod_confined)
elseif(ZEROD_SANITIZER STREQUAL thread)
  add_compile_options(-fsanitize=thread -Og -Wno-tsan)
  add_link_options(-fsanitize=thread)
  set(ZEROD_SANITIZER_OBJECTS zerod_abseil_order)
elseif(ZEROD_SANITIZER STREQUAL fuzz)
  add_compile_options(${address_checks} -fsanitize=fuzzer-no-link -O1 -D_GLIBCXX_ASSERTIONS
    -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
  add_link_options(${address_checks})
else()
  message(FATAL_ERROR "ZEROD_SANITIZER is address, thread or fuzz, not ${ZEROD_SANITIZER}")
endif()

add_compile_options(-g1 -fno-omit-frame-pointer)
include_directories(BEFORE SYSTEM ${PROJECT_SOURCE_DIR}/tests/sanitize/shim)
