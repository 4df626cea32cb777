# CLI11, compiled once instead of in each program's main file.
find_package(CLI11 CONFIG REQUIRED)

set(cli11_source "#include <CLI/CLI.hpp>\n")
foreach(part App Argv Config Encoding ExtraValidators Formatter Option Split StringTools
             TypeTools Validators)
  string(APPEND cli11_source "#include <CLI/impl/${part}_inl.hpp>\n")
endforeach()
file(CONFIGURE OUTPUT cli11.cc CONTENT "${cli11_source}")

add_library(zerod_cli11 STATIC ${CMAKE_CURRENT_BINARY_DIR}/cli11.cc)
target_compile_definitions(zerod_cli11 PUBLIC CLI11_COMPILE)
target_compile_options(zerod_cli11 PRIVATE -O0)
target_link_libraries(zerod_cli11 PUBLIC CLI11::CLI11)
