zerod_library(zerod_model_folder
  SOURCES export_adapter.cc export_model.cc folder_layout.cc job_files.cc model_folder.cc
  DEPS zerod_core zerod_files absl::flat_hash_map)

zerod_library(zerod_export_checkpoint
  SOURCES export_checkpoint.cc
  DEPS zerod_checkpoint zerod_model_folder)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

zerod_library(zerod_hub
  SOURCES hub.cc hub_client.cc hub_settings.cc
  DEPS zerod_model_folder absl::time CURL::libcurl OpenSSL::Crypto)
