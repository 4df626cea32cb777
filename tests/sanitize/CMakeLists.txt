add_library(zerod_abseil_order OBJECT)
zerod_configure(zerod_abseil_order PUBLIC HEADERS none
  SOURCES abseil_order.cc
  DEPS absl::synchronization ${CMAKE_DL_LIBS})

zerod_executable(canary HEADERS none
  SOURCES canary.cc
  DEPS absl::flat_hash_map absl::synchronization Threads::Threads)
