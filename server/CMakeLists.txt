add_subdirectory(monitor)

find_package(gRPC CONFIG REQUIRED)

zerod_library(zerod_job_machine HEADERS rpc
  SOURCES jobs/input_check.cc jobs/job_machine.cc jobs/job_machine_faults.cc
    jobs/job_machine_instructions.cc jobs/job_machine_prepare.cc jobs/job_machine_replicas.cc
    jobs/job_machine_requests.cc jobs/lr_journal.cc jobs/needs.cc jobs/pace.cc jobs/scheduler.cc
  DEPS zerod_rpc absl::str_format absl::time utf8_range::utf8_validity)

zerod_library(zerod_coordinator HEADERS rpc
  SOURCES admin_handlers.cc users.cc jobs/folders.cc pool/lineup.cc cluster.cc commit_queue.cc control_handlers.cc coordinator.cc file_handlers.cc
    worker_handlers.cc jobs/job_table.cc jobs/job_view.cc jobs/rendezvous.cc pool/placement.cc
    pool/standings.cc pool/worker_pool.cc tasks/relay.cc tasks/task_broker.cc
  DEPS zerod_checkpoint zerod_job_machine zerod_job_store zerod_control_proto zerod_host zerod_rpc
       absl::flat_hash_map absl::synchronization Threads::Threads)

# Nothing refers to it, so it is linked as an object: it registers itself for reflection.
add_custom_command(OUTPUT health.pb.cc health.pb.h
  COMMAND protobuf::protoc --cpp_out=. -I${CMAKE_CURRENT_SOURCE_DIR} health.proto
  DEPENDS health.proto)
add_library(zerod_health_proto OBJECT health.pb.cc)
target_link_libraries(zerod_health_proto PUBLIC protobuf::libprotobuf)
zerod_reuse_headers(zerod_health_proto rpc)

zerod_program(zerod-server HEADERS rpc
  SOURCES main.cc rpc_server.cc monitor/serve_monitor.cc
  DEPS zerod_coordinator zerod_flags zerod_health_proto zerod_monitor gRPC::grpc++_reflection)
