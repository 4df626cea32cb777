find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

set(ZEROD_RPC_INCLUDES
  <google/protobuf/generated_message_reflection.h> <google/protobuf/generated_message_tctable_impl.h>
  <google/protobuf/map_field.h> <google/protobuf/message.h> <google/protobuf/wire_format.h>
  <grpcpp/grpcpp.h> <grpcpp/impl/proto_utils.h> <grpcpp/impl/server_callback_handlers.h>
  <grpcpp/support/async_stream.h> <grpcpp/support/async_unary_call.h>
  <grpcpp/support/method_handler.h> CACHE INTERNAL "")
zerod_header_set(rpc INCLUDES ${ZEROD_RPC_INCLUDES} DEPS gRPC::grpc++ protobuf::libprotobuf)

# zerod_proto(NAME FILE [GRPC] DEPS...) compiles zerod/v1/FILE.proto, included as "zerod/v1/FILE.pb.h".
function(zerod_proto name file)
  cmake_parse_arguments(ARG "GRPC" "" "DEPS" ${ARGN})
  set(out ${CMAKE_CURRENT_BINARY_DIR}/generated)
  set(stem ${out}/zerod/v1/${file})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(flags --cpp_out=${out})
  if(ARG_GRPC)
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    list(APPEND flags --grpc_out=${out} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  file(MAKE_DIRECTORY ${out})
  add_custom_command(OUTPUT ${outputs}
    COMMAND protobuf::protoc ${flags} zerod/v1/${file}.proto
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    DEPENDS zerod/v1/${file}.proto zerod/v1/records.proto)
  add_library(${name} STATIC ${outputs})
  target_include_directories(${name} SYSTEM PUBLIC ${out})
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf ${ARG_DEPS})
  zerod_reuse_headers(${name} rpc)
endfunction()

zerod_proto(zerod_records_proto records)
zerod_proto(zerod_control_proto control GRPC DEPS zerod_records_proto gRPC::grpc++)
zerod_proto(zerod_worker_proto worker GRPC DEPS zerod_records_proto gRPC::grpc++)
