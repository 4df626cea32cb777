# What `cmake --install` puts in a prefix. The target `installable` builds all of it.

include(CMakePackageConfigHelpers)
add_custom_target(installable)
add_dependencies(installable programs)

# The programs find each other by being in one folder. They are installed as plain files, since
# install(TARGETS) would pad their RPATH in the build tree with empty entries, and the loader reads
# those as the working directory.
get_property(programs GLOBAL PROPERTY ZEROD_PROGRAMS)
foreach(program ${programs})
  install(PROGRAMS $<TARGET_FILE:${program}> DESTINATION bin)
endforeach()

function(zerod_install_completion shell folder name)
  set(script ${PROJECT_BINARY_DIR}/completion.${shell})
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:zerod>\" completion ${shell}
    OUTPUT_FILE \"${script}\" COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${script} DESTINATION share/${folder} RENAME ${name})
endfunction()

if(TARGET zerod)
  zerod_install_completion(bash bash-completion/completions zerod)
  zerod_install_completion(zsh zsh/site-functions _zerod)
  zerod_install_completion(fish fish/vendor_completions.d zerod.fish)
endif()
install(FILES LICENSE README.md DESTINATION share/doc/zerod)
install(DIRECTORY docs DESTINATION share/doc/zerod)

# Installs the static library FROM, with what it needs of this tree, as the shared library FILE.
# So a project that uses zerod::NAME has only LibTorch to find, and none of our other dependencies.
function(zerod_install_library name)
  cmake_parse_arguments(ARG "" "FROM;FILE" "DEPS" ${ARGN})
  set(target ${ARG_FROM}_shared)
  add_library(${target} SHARED $<TARGET_OBJECTS:${ARG_FROM}>)
  # DEPS come first: what they hold must not be taken from the static libraries a second time.
  target_link_libraries(${target} PUBLIC ${ARG_DEPS} PRIVATE ${ARG_FROM})
  target_compile_features(${target} INTERFACE cxx_std_20)
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${name} OUTPUT_NAME ${ARG_FILE} LINKER_LANGUAGE CXX
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} EXPORT zerod LIBRARY DESTINATION lib INCLUDES DESTINATION include)
  add_dependencies(installable ${target})
endfunction()

zerod_install_library(zerod FROM zerod_engine FILE zerod DEPS $<INSTALL_INTERFACE:zerod::libtorch>)
if(TARGET zerod_job)
  zerod_install_library(job FROM zerod_job FILE zerod_job DEPS zerod_engine_shared)
endif()
install(DIRECTORY include/zerod DESTINATION include)

set(package_dir lib/cmake/zerod)
configure_package_config_file(cmake/zerodConfig.cmake.in package/zerodConfig.cmake
  INSTALL_DESTINATION ${package_dir} NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(package/zerodConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
install(EXPORT zerod FILE zerodTargets.cmake NAMESPACE zerod:: DESTINATION ${package_dir})
