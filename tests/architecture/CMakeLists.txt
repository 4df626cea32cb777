add_test(NAME Architecture.IncludesFollowTheLayers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check)
add_test(NAME Architecture.TheCheckRefusesWhatTheDesignRulesOut
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_test.sh)
