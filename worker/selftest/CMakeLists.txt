zerod_library(zerod_kernel_checks HEADERS torch
  SOURCES check.cc kernel_checks.cc layer_checks.cc
  DEPS zerod_models absl::str_format)

# With main(), so that a test can link the whole program to other kernels.
zerod_library(zerod_selftest HEADERS torch
  SOURCES child.cc collective_checks.cc group.cc machine.cc main.cc report.cc selftest.cc
          training_checks.cc
  DEPS zerod_kernel_checks zerod_process zerod_version)

zerod_program(zerod-selftest HEADERS none SOURCES ${PROJECT_BINARY_DIR}/empty.cc DEPS zerod_selftest)
