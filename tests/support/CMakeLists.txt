zerod_library(zerod_model_fixture SOURCES model_fixture.cc DEPS zerod_core zerod_files)
