zerod_executable(crosscheck_driver SOURCES driver.cc DEPS zerod_data zerod_host zerod_hub)
add_dependencies(crosscheck_driver zerod-parquet)
