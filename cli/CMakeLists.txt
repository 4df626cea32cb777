# What the programs' command lines share.
zerod_library(zerod_version HEADERS none SOURCES version.cc)
target_compile_definitions(zerod_version PRIVATE ZEROD_VERSION="${PROJECT_VERSION}")

zerod_library(zerod_program_flags
  SOURCES completion.cc flag_types.cc program_flags.cc
  DEPS zerod_cli11 zerod_core zerod_version absl::strings absl::time)
