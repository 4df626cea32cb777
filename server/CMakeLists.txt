add_subdirectory(monitor)

find_package(gRPC CONFIG REQUIRED)

zerod_library(zerod_job_machine HEADERS rpc
  SOURCES job/input_check.cc job/job_machine.cc job/job_machine_faults.cc job/job_machine_orders.cc
    job/job_machine_prepare.cc job/job_machine_wishes.cc job/lr_journal.cc job/needs.cc job/pace.cc
    job/scheduler.cc
  DEPS zerod_proto_convert absl::str_format absl::time utf8_range::utf8_validity)

zerod_library(zerod_coordinator HEADERS rpc
  SOURCES coordinator.cc coordinator_files.cc coordinator_pool.cc coordinator_queue.cc
          coordinator_ranks.cc coordinator_status.cc coordinator_tasks.cc relay.cc
  DEPS zerod_job_machine zerod_job_store zerod_control_proto zerod_rpc absl::flat_hash_map
       absl::synchronization)

# Nothing refers to it, so it is linked as an object: it registers itself for reflection.
add_custom_command(OUTPUT health.pb.cc health.pb.h
  COMMAND protobuf::protoc --cpp_out=. -I${CMAKE_CURRENT_SOURCE_DIR} health.proto
  DEPENDS health.proto)
add_library(zerod_health_proto OBJECT health.pb.cc)
target_link_libraries(zerod_health_proto PUBLIC protobuf::libprotobuf)
zerod_reuse_headers(zerod_health_proto rpc)

zerod_program(zerod-server HEADERS rpc
  SOURCES main.cc rpc_server.cc monitor/serve_monitor.cc
  DEPS zerod_access zerod_coordinator zerod_health_proto zerod_monitor zerod_cli11
       zerod_program_flags gRPC::grpc++_reflection)
