zerod_library(zerod_roots
  SOURCES confine.cc job_paths.cc roots.cc
  DEPS zerod_core zerod_tensorboard absl::statusor absl::strings)
