zerod_library(zerod_tensorboard
  SOURCES event_file.cc event_log.cc
  DEPS zerod_core zerod_files absl::crc32c absl::time)
