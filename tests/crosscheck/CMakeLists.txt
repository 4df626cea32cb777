zerod_executable(crosscheck_driver SOURCES driver.cc DEPS zerod_data zerod_hub)
