# This machine, and the processes on it.

zerod_library(zerod_host SOURCES host.cc DEPS absl::status absl::statusor absl::strings)

zerod_library(zerod_process
  SOURCES stop_signals.cc subprocess.cc
  DEPS absl::status absl::statusor absl::strings absl::synchronization absl::time Threads::Threads)
