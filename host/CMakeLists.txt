zerod_library(zerod_host
  SOURCES host.cc leftover_files.cc standard_streams.cc stop_signals.cc subprocess.cc version.cc
    sandbox/confine.cc sandbox/roots.cc
  DEPS zerod_core zerod_files absl::synchronization absl::time Threads::Threads)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/cli11.cmake)
zerod_library(zerod_flags SOURCES flags/completion.cc flags/flag_types.cc flags/program_flags.cc
    flags/suggestions.cc
  DEPS zerod_cli11 zerod_host)
