zerod_library(zerod_job_machine HEADERS rpc
  SOURCES job_machine.cc job_machine_faults.cc job_machine_orders.cc
  DEPS zerod_proto_convert absl::time)

zerod_program(zerod-server HEADERS rpc
  SOURCES coordinator.cc coordinator_pool.cc coordinator_ranks.cc main.cc rpc_server.cc
  DEPS zerod_job_machine zerod_job_store zerod_control_proto zerod_rpc zerod_cli11
       absl::str_format absl::synchronization)
