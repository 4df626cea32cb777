zerod_library(zerod_core
  SOURCES exact_sum.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format nlohmann_json::nlohmann_json)
