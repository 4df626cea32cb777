zerod_tool(engine_bench HEADERS torch SOURCES engine_driver.cc DEPS zerod_models)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

zerod_tool(coordinator_bench HEADERS rpc
  SOURCES coordinator.cc simulated_hosts.cc
  DEPS zerod_cli11 zerod_client zerod_host zerod_rpc)
add_dependencies(coordinator_bench zerod)
