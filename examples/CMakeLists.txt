foreach(name autoencoder distill)
  zerod_executable(${name} HEADERS torch SOURCES ${name}.cc DEPS zerod::zerod)
  add_test(NAME Examples.${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launch 2 $<TARGET_FILE:${name}>)
endforeach()

# A rank program. tests/cluster runs it on a cluster.
zerod_executable(spirals HEADERS torch SOURCES spirals.cc DEPS zerod::job)
