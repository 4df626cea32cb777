add_library(zerod_library_order OBJECT)
zerod_configure(zerod_library_order PUBLIC HEADERS none
  SOURCES abseil_order.cc grpc_order.cc
  DEPS absl::status absl::synchronization ${CMAKE_DL_LIBS})

add_library(zerod_confined OBJECT)
zerod_configure(zerod_confined PUBLIC HEADERS none SOURCES confined.cc)

zerod_executable(canary HEADERS none
  SOURCES canary.cc
  DEPS absl::flat_hash_map absl::synchronization Threads::Threads)
