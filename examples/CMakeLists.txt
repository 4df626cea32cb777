foreach(name autoencoder distill)
  zerod_executable(${name} SOURCES ${name}.cc DEPS zerod::zerod)
  zerod_reuse_headers(${name} zerod_torch_headers)
  add_test(NAME Examples.${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launch 2 $<TARGET_FILE:${name}>)
endforeach()
