zerod_preloaded(disk_hooks)

zerod_executable(gated_rank HEADERS torch SOURCES gated_rank.cc DEPS zerod_trainer)

zerod_library(zerod_soak HEADERS rpc_test
  SOURCES deployment.cc descendants.cc plan.cc run_plan.cc testbed.cc workload.cc
  DEPS zerod_client zerod_model_fixture zerod_s3 zerod_store_server)
add_dependencies(zerod_soak disk_hooks gated_rank zerod zerod-rank)

zerod_tool(soak HEADERS test SOURCES soak.cc DEPS zerod_soak)
zerod_tool(endurance HEADERS test SOURCES endurance.cc DEPS zerod_soak)

zerod_test(soak_test SOURCES soak_test.cc DEPS zerod_soak)
