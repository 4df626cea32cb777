# Not its CMake package, which wants compression libraries too.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(utf8proc CONFIG REQUIRED)

# Not a glob, which would have every ./zerod run the build.
set(page_files
  app.js chart.js charts.js compare.js details.js dom.js format.js icon.svg index.html job.js
  style.css timeline.js workers.js)
list(TRANSFORM page_files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/page/)
add_custom_command(OUTPUT page_files.cc
  COMMAND ${CMAKE_COMMAND} "-DFILES=${page_files}" -DOUT=page_files.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${page_files} VERBATIM)

zerod_library(zerod_http_server HEADERS none
  SOURCES http_connection.cc http_server.cc ${CMAKE_CURRENT_BINARY_DIR}/page_files.cc
  DEPS absl::statusor absl::strings absl::time OpenSSL::SSL Threads::Threads)
target_include_directories(zerod_http_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
target_compile_definitions(zerod_http_server PRIVATE
  CPPHTTPLIB_OPENSSL_SUPPORT CPPHTTPLIB_LISTEN_BACKLOG=128)
# The library is one header of 20,000 lines, and serves a few requests a second.
target_compile_options(zerod_http_server PRIVATE -O0)

zerod_library(zerod_monitor HEADERS rpc
  SOURCES cluster_view.cc curves.cc metrics.cc monitor.cc page_data.cc
  DEPS zerod_control_proto zerod_http_server zerod_rpc absl::str_format nlohmann_json::nlohmann_json
       utf8proc::utf8proc)
