zerod_library(zerod_roots
  SOURCES confine.cc job_paths.cc roots.cc
  DEPS zerod_core zerod_tensorboard absl::cleanup absl::statusor absl::strings)
