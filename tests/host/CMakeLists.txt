zerod_test(host_test SOURCES leftover_files_test.cc sandbox/roots_test.cc standard_streams_test.cc
  DEPS zerod_host)

get_property(programs GLOBAL PROPERTY ZEROD_PROGRAMS)
foreach(case EveryProgramPrintsItsVersion BashCompletesCommandsFlagsAndValues
    BashOffersJustTheFlagsThatEachHelpShows AnUnknownShellIsRefused)
  add_test(NAME CommandLine.${case}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/flags/cli_test.sh ${case} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
            ${PROJECT_VERSION} ${programs})
endforeach()
