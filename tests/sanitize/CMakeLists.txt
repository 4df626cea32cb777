add_library(zerod_abseil_order OBJECT)
zerod_configure(zerod_abseil_order PUBLIC HEADERS none
  SOURCES abseil_order.cc
  DEPS absl::synchronization ${CMAKE_DL_LIBS})

add_library(zerod_confined OBJECT)
zerod_configure(zerod_confined PUBLIC HEADERS none SOURCES confined.cc)

zerod_executable(canary HEADERS none
  SOURCES canary.cc
  DEPS absl::flat_hash_map absl::synchronization Threads::Threads)
