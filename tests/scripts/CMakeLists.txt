foreach(case InstallsAFileWithTheRightChecksum LeavesNothingOfAFileThatIsNotThePinnedOne
    LeavesNothingOfAFailedDownload)
  add_test(NAME GetMicromamba.${case}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/get_micromamba_test.sh ${case})
  set_tests_properties(GetMicromamba.${case} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
