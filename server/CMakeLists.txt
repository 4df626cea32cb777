add_subdirectory(monitor)

find_package(OpenSSL REQUIRED)

zerod_library(zerod_access SOURCES access.cc DEPS zerod_rpc OpenSSL::Crypto)

zerod_library(zerod_job_machine HEADERS rpc
  SOURCES job_machine.cc job_machine_faults.cc job_machine_orders.cc
  DEPS zerod_proto_convert absl::time)

zerod_library(zerod_coordinator HEADERS rpc
  SOURCES coordinator.cc coordinator_pool.cc coordinator_ranks.cc
  DEPS zerod_job_machine zerod_job_store zerod_control_proto absl::str_format absl::synchronization)

zerod_program(zerod-server HEADERS rpc
  SOURCES main.cc rpc_server.cc
  DEPS zerod_access zerod_coordinator zerod_rpc zerod_cli11)
