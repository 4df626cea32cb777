zerod_library(zerod_checkpoint
  SOURCES checkpoint.cc checkpoint_root.cc layout.cc manifest.cc manifest_json.cc save.cc
  DEPS zerod_core zerod_files absl::synchronization)
set_source_files_properties(save.cc PROPERTIES COMPILE_DEFINITIONS ZEROD_VERSION="${PROJECT_VERSION}")
